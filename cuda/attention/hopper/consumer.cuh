// A warpgroup that takes 64 own rows through the steps that they need.
#pragma once

#include "attention/hopper/products.cuh"
#include "sm90/barrier.cuh"
#include "sm90/tma.cuh"

constexpr int SLICES_BARRIER = 2, FIRST_TURN_BARRIER = 3;

// The consumers start each step's products in turn, so that one's softmax runs under another's products.
template <class Tile>
DEVICE void await_turn(int consumer) {
  if (Tile::takes_turns) sync_named_barrier<2 * WARPGROUP>(FIRST_TURN_BARRIER + consumer);
}

template <class Tile>
DEVICE void pass_turn(int consumer) {
  int next = consumer == Tile::consumers - 1 ? 0 : consumer + 1;
  if (Tile::takes_turns) arrive_at_named_barrier<2 * WARPGROUP>(FIRST_TURN_BARRIER + next);
}

template <class Tile>
struct consumer_state {
  int number;
  pipeline_state at;  // of `step`
  attention_step step;
  own_operand<Tile, Tile::qk_width> first_own;
  own_operand<Tile, Tile::v_width> second_own;
};

template <class Tile>
DEVICE void move_on(const attention_pass &pass, consumer_state<Tile> *self) {
  advance<Tile::stages>(&self->at);
  self->step = next_step<Tile>(pass, self->step);
}

// Lets the steps that start before `end` go by.
template <class Tile>
DEVICE void skip_steps(const attention_pass &pass, hopper_memory<Tile> &memory, int end, consumer_state<Tile> *self) {
#pragma unroll 1
  for (; self->step.first < end; move_on(pass, self)) {
    mbarrier_wait(shared_address(&memory.stage_full[self->at.stage]), self->at.parity);
    await_turn<Tile>(self->number);
    pass_turn<Tile>(self->number);
    mbarrier_arrive_as_warp(shared_address(&memory.stage_empty[self->at.stage]));
  }
}

template <fo_dtype T, class Tile>
DEVICE void start_scores(const hopper_memory<Tile> &memory, consumer_state<Tile> &self, step_products<Tile> *made) {
  start_multiplying<T>(self.first_own, shared_address(memory.tiles.other[self.at.stage]), made->scores);
}

template <fo_dtype T, class Tile>
DEVICE void start_gradients(const hopper_memory<Tile> &memory, consumer_state<Tile> &self, step_products<Tile> *made) {
  uint32_t other = shared_address(memory.tiles.other[self.at.stage]) + memory.tiles.second_other;
  if constexpr (Tile::sums_gradients) start_multiplying<T>(self.second_own, other, made->gradients);
}

// Waits for the sums of the step in `stage`, which are followed by so many other groups, and gives the stage up.
template <int LATER, class Tile>
DEVICE void finish_sums(hopper_memory<Tile> &memory, uint32_t stage, step_factors<Tile> *factors,
                        own_rows<Tile> *rows) {
  wgmma_wait<LATER>();
  fence_sums(factors, rows);
  mbarrier_arrive_as_warp(shared_address(&memory.stage_empty[stage]));
}

// Takes the steps from the present one until `end`, of which there is at least one.
template <fo_dtype T, class Tile>
DEVICE void take_steps(const attention_pass &pass, const attention_item &item, int end, uint32_t item_empty, int offset,
                       hopper_memory<Tile> &memory, consumer_state<Tile> *self, own_rows<Tile> *rows) {
  int slice = self->number % Tile::slices;
  step_factors<Tile> factors;
  auto await_step = [&] {
    mbarrier_wait(shared_address(&memory.stage_full[self->at.stage]), self->at.parity);
    if (!comes_by_tma<Tile>(pass, item, self->step)) fence_proxy_async();
  };
  auto weigh_step = [&](step_products<Tile> *made) {
    fence_products(made);
    if (Tile::own != IN_REGISTERS && next_step<Tile>(pass, self->step).first >= end) {
      mbarrier_arrive_as_warp(item_empty);
    }
    weigh(pass, self->step, memory.tiles.statistics[self->at.stage], rows, made);
  };
  {
    step_products<Tile> made;
    await_step();
    await_turn<Tile>(self->number);
    start_scores<T>(memory, *self, &made);
    start_gradients<T>(memory, *self, &made);
    pass_turn<Tile>(self->number);
    start_rows(pass, item, offset, rows);
    wgmma_wait<0>();
    weigh_step(&made);
    pack_factors<T>(made, &factors);
  }
  uint32_t stage = self->at.stage;  // of the step that `factors` belong to
#pragma unroll 1
  for (move_on(pass, self); self->step.first < end; move_on(pass, self)) {
    step_products<Tile> made;
    uint32_t earlier = shared_address(memory.tiles.other[stage]);
    if constexpr (Tile::order == AFTER_SUMS) {
      await_turn<Tile>(self->number);
      start_sums<T>(earlier, slice, &factors, rows);
      await_step();
      finish_sums<0>(memory, stage, &factors, rows);
    } else {
      await_step();
      await_turn<Tile>(self->number);
    }
    if (Tile::order == BEHIND_SUMS) start_sums<T>(earlier, slice, &factors, rows);
    start_scores<T>(memory, *self, &made);
    if (Tile::order == BEHIND_SUMS && !Tile::sums_gradients) pass_turn<Tile>(self->number);
    if (Tile::order == BEHIND_SUMS) finish_sums<1>(memory, stage, &factors, rows);
    start_gradients<T>(memory, *self, &made);
    if (Tile::order == BEFORE_SUMS) start_sums<T>(earlier, slice, &factors, rows);
    if (Tile::order != BEHIND_SUMS || Tile::sums_gradients) pass_turn<Tile>(self->number);
    wgmma_wait<Tile::order == BEFORE_SUMS ? 1 : 0>();
    weigh_step(&made);
    if constexpr (Tile::order == BEFORE_SUMS) {
      // This wait is already over. Its loop keeps ptxas from moving the next one up, ahead of the exponentials.
      fence_products(&made);
      mbarrier_wait(shared_address(&memory.stage_full[self->at.stage]), self->at.parity);
      finish_sums<0>(memory, stage, &factors, rows);
    }
    rescale_sums(made, rows);
    pack_factors<T>(made, &factors);
    stage = self->at.stage;
  }
  start_sums<T>(shared_address(memory.tiles.other[stage]), slice, &factors, rows);
  finish_sums<0>(memory, stage, &factors, rows);
}

DEVICE attention_span uniform(attention_span span) {
  return {uniform(span.first), uniform(span.end)};
}

template <fo_dtype T, class Tile>
DEVICE void run_consumer(const attention_pass &pass, hopper_memory<Tile> &memory, int number) {
  int offset = number / Tile::slices * WARPGROUP_ROWS;
  int warp_offset = offset + (int)threadIdx.x % WARPGROUP / WARP * WARP_ROWS;
  consumer_state<Tile> self;
  self.number = number, self.at = {0, 0};
  if (number == Tile::consumers - 1) pass_turn<Tile>(number);
  for (pipeline_state at = {0, 0};; advance<Tile::own_buffers>(&at)) {
    uint32_t item_empty = shared_address(&memory.item_empty[at.stage]);
    mbarrier_wait(shared_address(&memory.item_full[at.stage]), at.parity);
    attention_item item = memory.items[at.stage];
    item = {uniform(item.sequence), uniform(item.head), uniform(item.first), uniform(item.rows), uniform(item.others)};
    if (item.rows == 0) break;
    attention_span needed = uniform(memory.needed[at.stage][number]);
    own_rows<Tile> rows;
    self.step = first_step(item);
    if (needed.first < needed.end) {
      const char *own = memory.tiles.own[at.stage];
      find_operand(own, offset, &self.first_own);
      if (Tile::sums_gradients) find_operand(own + memory.tiles.second_own, offset, &self.second_own);
      if (Tile::own == IN_REGISTERS) mbarrier_arrive_as_warp(item_empty);
      skip_steps(pass, memory, needed.first - Tile::step + 1, &self);
      take_steps<T>(pass, item, needed.end, item_empty, warp_offset, memory, &self, &rows);
    } else {
      mbarrier_arrive_as_warp(item_empty);
      start_rows(pass, item, warp_offset, &rows);
    }
    skip_steps(pass, memory, item.others.end, &self);
    // The other slice must have read the old deltas.
    if (Tile::slices > 1 && pass.renews_deltas) sync_named_barrier<Tile::warps * WARP>(SLICES_BARRIER);
    finish_rows<T>(pass, item, warp_offset, number % Tile::slices, rows);
  }
  if (number == 0) await_turn<Tile>(number);  // which leaves no barrier half full
}

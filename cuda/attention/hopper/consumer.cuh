// A warpgroup that takes 64 own rows through the steps that they need.
#pragma once

#include "attention/hopper/products.cuh"
#include "sm90/barrier.cuh"
#include "sm90/tma.cuh"

constexpr int SLICES_BARRIER = 2, FIRST_TURN_BARRIER = 3;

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
  own_operand<Tile, Tile::qk_slice> first_own;
  own_operand<Tile, Tile::v_slice> second_own;
};

template <class Tile>
DEVICE void move_on(const attention_pass &pass, consumer_state<Tile> *self) {
  advance<Tile::stages>(&self->at);
  self->step = next_step<Tile>(pass, self->step);
}

// By keys each thread reads statistics there, and so arrives for itself.
template <class Tile>
DEVICE void release_stage(hopper_memory<Tile> &memory, uint32_t stage) {
  uint32_t empty = shared_address(&memory.stage_empty[stage]);
  Tile::by_keys ? mbarrier_arrive(empty) : mbarrier_arrive_as_warp(empty);
}

// Lets the steps that start before `end` go by.
template <class Tile>
DEVICE void skip_steps(const attention_pass &pass, hopper_memory<Tile> &memory, int end, consumer_state<Tile> *self) {
#pragma unroll 1
  for (; self->step.first < end; move_on(pass, self)) {
    mbarrier_wait(shared_address(&memory.stage_full[self->at.stage]), self->at.parity);
    await_turn<Tile>(self->number);
    pass_turn<Tile>(self->number);
    release_stage(memory, self->at.stage);
  }
}

// Its barrier also shows that the other slice has read the deltas, which this one may renew.
template <class Tile>
DEVICE void add_halves(float4 *room, step_products<Tile> *made) {
  static_assert(Tile::consumers == 2 && Tile::stages % 2 == 0);
  constexpr int threads = 2 * WARPGROUP, each = Tile::step / 8, count = Tile::sums_gradients ? 2 * each : each;
  int thread = (int)thread_read_again() - WARPGROUP;
#pragma unroll
  for (int i = 0; i < count; i++) {
    const float *own = (i < each ? made->scores : made->gradients) + i % each * 4;
    room[i * threads + thread] = {own[0], own[1], own[2], own[3]};
  }
  sync_named_barrier<threads>(SLICES_BARRIER);
#pragma unroll
  for (int i = 0; i < count; i++) {
    float *own = (i < each ? made->scores : made->gradients) + i % each * 4;
    float4 half = room[i * threads + (thread ^ WARPGROUP)];
    own[0] += half.x, own[1] += half.y, own[2] += half.z, own[3] += half.w;
  }
}

// Takes the steps from the present one until `end`, of which there is at least one. A turn has the sums of one step
// and the first products of the next.
template <fo_dtype T, class Tile>
DEVICE void take_steps(const attention_pass &pass, const attention_item &item, int end, int offset,
                       hopper_memory<Tile> &memory, consumer_state<Tile> *self, own_rows<Tile> *rows) {
  step_factors<Tile> factors;
  int slice = self->number % Tile::slices;
  uint32_t summed = self->at.stage;  // the stage that `factors` belong to
  auto other_in = [&](uint32_t stage) { return shared_address(memory.tiles.other[stage]); };
  auto await_step = [&] {
    mbarrier_wait(shared_address(&memory.stage_full[self->at.stage]), self->at.parity);
    if (!comes_by_tma<Tile>(pass, item, self->step)) fence_proxy_async();
  };
  auto start_gradients = [&](step_products<Tile> *made) {
    uint32_t other = other_in(self->at.stage) + memory.tiles.second_other;
    if constexpr (Tile::sums_gradients) start_multiplying<T>(&self->second_own, other, slice, made->gradients);
    pass_turn<Tile>(self->number);
  };
  auto weigh_step = [&](step_products<Tile> *made) {
    wait_for_products(made);
    if (!Tile::holds_own && next_step<Tile>(pass, self->step).first >= end) {
      mbarrier_arrive(shared_address(&memory.item_empty));
    }
    if constexpr (Tile::slices > 1) add_halves(memory.halves[self->at.stage % 2], made);
    weigh<T>(pass, self->step, memory.tiles.statistics[self->at.stage], rows, made, &factors);
    summed = self->at.stage;
  };
  {
    step_products<Tile> made;
    await_step();
    await_turn<Tile>(self->number);
    start_multiplying<T>(&self->first_own, other_in(self->at.stage), slice, made.scores);
    start_gradients(&made);
    start_rows(pass, item, offset, rows);  // whose loads the products hide
    weigh_step(&made);
  }
#pragma unroll 1
  for (move_on(pass, self); self->step.first < end; move_on(pass, self)) {
    step_products<Tile> made;
    if (Tile::queues_scores) await_step();
    await_turn<Tile>(self->number);
    start_sums<T>(other_in(summed), slice, &factors, rows);
    if constexpr (Tile::queues_scores) {
      start_multiplying<T>(&self->first_own, other_in(self->at.stage), slice, made.scores);
      wait_for_sums<1>(&factors, rows);
      release_stage(memory, summed);
    } else {
      await_step();
      wait_for_sums<0>(&factors, rows);
      release_stage(memory, summed);
      start_multiplying<T>(&self->first_own, other_in(self->at.stage), slice, made.scores);
    }
    start_gradients(&made);
    weigh_step(&made);
  }
  start_sums<T>(other_in(summed), slice, &factors, rows);
  wait_for_sums<0>(&factors, rows);
  release_stage(memory, summed);
}

DEVICE attention_span uniform(attention_span span) {
  return {uniform(span.first), uniform(span.end)};
}

template <fo_dtype T, class Tile>
DEVICE void run_consumer(const attention_pass &pass, hopper_memory<Tile> &memory, int number) {
  int offset = number / Tile::slices * WARPGROUP_ROWS, slice = number % Tile::slices;
  int warp_offset = offset + (int)threadIdx.x % WARPGROUP / WARP * WARP_ROWS;
  consumer_state<Tile> self;
  self.number = number, self.at = {0, 0};
  if (number == Tile::consumers - 1) pass_turn<Tile>(number);
  for (uint32_t parity = 0;; parity ^= 1) {
    mbarrier_wait(shared_address(&memory.item_full), parity);
    attention_item item = memory.item;
    item = {uniform(item.sequence), uniform(item.head), uniform(item.first), uniform(item.rows), uniform(item.others)};
    if (item.rows == 0) break;
    attention_span needed = uniform(memory.needed[number]);
    own_rows<Tile> rows;
    self.step = first_step(item);
    if (needed.first < needed.end) {
      find_operand(memory.tiles.own, offset, slice, &self.first_own);
      if (Tile::sums_gradients)
        find_operand(memory.tiles.own + memory.tiles.second_own, offset, slice, &self.second_own);
      if (Tile::holds_own) mbarrier_arrive(shared_address(&memory.item_empty));
      skip_steps(pass, memory, needed.first - Tile::step + 1, &self);
      take_steps<T>(pass, item, needed.end, warp_offset, memory, &self, &rows);
    } else {
      mbarrier_arrive(shared_address(&memory.item_empty));
      start_rows(pass, item, warp_offset, &rows);
    }
    skip_steps(pass, memory, item.others.end, &self);
    finish_rows<T>(pass, item, warp_offset, slice, rows);
  }
  if (number == 0) await_turn<Tile>(number);  // which leaves no barrier half full
}

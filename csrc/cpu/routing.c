#include "ops/routing.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/span.h"

static bool check_row_for_each_slot(const fo_tensor *rows, const char *name, const fo_tensor *row_of_slot,
                                    fo_error *error) {
  int64_t slots = row_of_slot->shape[0] * row_of_slot->shape[1];
  return rows->shape[0] == slots ||
         fo_refuse(error, "%s has %" PRId64 " rows but row_of_slot has %" PRId64 " slots in all", name, rows->shape[0],
                   slots);
}

static bool route_check(const route_args *args, fo_error *error) {
  int64_t experts = args->offsets.shape[0], rows = args->token_of_row.shape[0];
  if (experts < 1 || experts > FO_MOST_EXPERTS) {
    return fo_refuse(error, "offsets has %" PRId64 " experts but must have from 1 to %d", experts, FO_MOST_EXPERTS);
  }
  if (rows > INT32_MAX) return fo_refuse(error, "token_of_row has %" PRId64 " rows but must have under 2^31", rows);
  return check_row_for_each_slot(&args->token_of_row, "token_of_row", &args->row_of_slot, error) &&
         fo_check_int32("offsets", &args->offsets, error) &&
         fo_check_int32("token_of_row", &args->token_of_row, error) &&
         fo_check_int32("slot_of_row", &args->slot_of_row, error) &&
         fo_check_int32("row_of_slot", &args->row_of_slot, error) && fo_check_int32("partials", &args->partials, error);
}

static bool route_check_values(const route_args *args, fo_error *error) {
  long long slots = args->top_k_index.shape[1], experts = args->offsets.shape[0];
  for (long long i = 0; i < args->token_of_row.shape[0]; i++) {
    if (expert_of_slot(args, i / slots, i % slots) != FO_BAD_SLOT) continue;
    long long id = id_of_slot(args, i / slots, i % slots);
    return fo_refuse_index(error, FO_BAD_EXPERT, i / slots, i % slots, id, experts, experts);
  }
  return true;
}

static void route_cpu(const route_args *args) {
  int64_t rows = args->token_of_row.shape[0], slots = args->top_k_index.shape[1];
  int32_t next_row[FO_MOST_EXPERTS] = {0}, end = 0;
  for (int64_t i = 0; i < rows; i++) {
    int32_t expert = expert_of_slot(args, i / slots, i % slots);
    if (expert >= 0) next_row[expert]++;
  }
  for (int64_t expert = 0; expert < args->offsets.shape[0]; expert++) {
    int32_t start = end;
    end += next_row[expert];
    next_row[expert] = start;
    *int32_at(&args->offsets, expert * args->offsets.strides[0]) = end;
  }
  for (int64_t i = 0; i < rows; i++) {
    int64_t token = i / slots, slot = i % slots;
    int32_t expert = expert_of_slot(args, token, slot), row = expert >= 0 ? next_row[expert]++ : expert;
    *int32_at(&args->row_of_slot, slot_offset(&args->row_of_slot, token, slot)) = row;
    float weight = fo_load(&args->top_k_weights, slot_offset(&args->top_k_weights, token, slot));
    if (row >= 0 && row < rows) describe_row(args, row, token, i, weight);
  }
  for (int64_t row = end; row < rows; row++) describe_row(args, row, -1, -1, 0.0f);
}

static bool gather_rows_check(const gather_rows_args *args, fo_error *error) {
  int64_t rows = fo_indexed_rows(&args->x, &args->gather);
  return rows == args->y.shape[0] ||
         fo_refuse(error, "y has %" PRId64 " rows but x has %" PRId64, args->y.shape[0], rows);
}

static void gather_rows_cpu(const gather_rows_args *args) {
  int64_t columns = args->y.shape[1];
  float values[FO_SPAN];
  for (int64_t row = 0; row < args->y.shape[0] && columns > 0; row++) {
    int64_t from = fo_indexed_row(&args->x, &args->gather, row);
    float scale = gathered_scale(args, row);
    for (int64_t start = 0; start < columns; start += FO_SPAN) {
      int count = fo_span_length(start, columns);
      if (from < 0) {
        fo_fill_span(0.0f, count, values);
      } else {
        fo_read_row(&args->x, from, start, count, values);
        fo_scale_span(scale, count, values);
      }
      fo_write_row(&args->y, row, start, count, values);
    }
  }
}

static bool combine_rows_check(const combine_rows_args *args, fo_error *error) {
  return fo_check_int32("row_of_slot", &args->row_of_slot, error) &&
         check_row_for_each_slot(&args->y, "y", &args->row_of_slot, error);
}

static void combine_span(const combine_rows_args *args, int64_t token, int64_t start, int count) {
  float sums[FO_SPAN], values[FO_SPAN];
  fo_fill_span(0.0f, count, sums);
  for (int64_t slot = 0; slot < args->row_of_slot.shape[1]; slot++) {
    int32_t row = checked_row(&args->row_of_slot, token, slot, args->y.shape[0]);
    if (row == FO_BAD_SLOT) fo_fill_span(NAN, count, sums);
    if (row < 0) continue;
    float scale = combined_scale(args, row);
    fo_read_row(&args->y, combined_row(args, token, slot, row), start, count, values);
    for (int i = 0; i < count; i++) sums[i] += scale * values[i];
  }
  if (fo_given(&args->addend)) {
    fo_round_span(args->y.dtype, count, sums);
    fo_read_row(&args->addend, token, start, count, values);
    fo_add_span(count, values, sums);
  }
  fo_write_row(&args->out, token, start, count, sums);
}

static void combine_rows_cpu(const combine_rows_args *args) {
  int64_t columns = args->out.shape[1];
  for (int64_t token = 0; token < args->out.shape[0] && columns > 0; token++) {
    for (int64_t start = 0; start < columns; start += FO_SPAN) {
      combine_span(args, token, start, fo_span_length(start, columns));
    }
  }
}

static bool routing_weight_gradient_check(const routing_weight_gradient_args *args, fo_error *error) {
  if (fo_given(&args->x) != fo_given(&args->partners)) return fo_refuse(error, "x and partners come only together");
  if (fo_given(&args->offsets) && (!fo_given(&args->partners) || args->offsets.shape[0] == 0)) {
    return fo_refuse(error, "offsets is given but partners has no rows");
  }
  return fo_check_int32("row_of_slot", &args->row_of_slot, error);
}

static float weight_gradient_of(const routing_weight_gradient_args *args, int64_t token, int32_t row) {
  double sum = 0.0;
  for (int64_t part = 0; part < args->dscales.shape[1]; part++) {
    sum += fo_load(&args->dscales, fo_offset(&args->dscales, row, part));
  }
  int64_t columns = args->x.shape[1], partner = partner_of_row(args, row);
  float own[FO_SPAN], other[FO_SPAN];
  for (int64_t start = 0; start < columns; start += FO_SPAN) {
    int count = fo_span_length(start, columns);
    fo_read_row(&args->x, token, start, count, own);
    fo_read_row(&args->partners, partner, start, count, other);
    for (int i = 0; i < count; i++) sum += (double)own[i] * other[i];
  }
  return (float)sum;
}

static void routing_weight_gradient_cpu(const routing_weight_gradient_args *args) {
  int64_t slots = args->dweights.shape[1], rows = gradient_rows(args);
  for (int64_t i = 0; i < args->dweights.shape[0] * slots; i++) {
    int64_t token = i / slots, slot = i % slots;
    int32_t row = checked_row(&args->row_of_slot, token, slot, rows);
    fo_store(&args->dweights, slot_offset(&args->dweights, token, slot),
             row < 0 ? marker_value(row) : weight_gradient_of(args, token, row));
  }
}

FO_REGISTER_CHECKING_VALUES(moe_experts, route, ROUTE)
FO_REGISTER(routing, gather_rows, GATHER_ROWS)
FO_REGISTER(routing, combine_rows, COMBINE_ROWS)
FO_REGISTER(routing, routing_weight_gradient, ROUTING_WEIGHT_GRADIENT)

FO_EXPORT(MOST_EXPERTS)

// dK = transposed(dS) Q and dV = transposed(P) dY, for ROWS keys of one head. The query heads that share them
// are taken one after another, so no two threadgroups add to the same row.
using namespace ort_mlx;
threadgroup float query_tile[TILE * (HEAD + GAP)];
threadgroup float slope_tile[TILE * (HEAD + GAP)];
threadgroup float statistics_tile[TILE * STATISTICS];

const int heads = query_shape[1], query_count = query_shape[2], key_heads = key_shape[1],
          key_count = key_shape[2];
const Task task = task_of(threadgroup_position_in_grid.x, key_heads, key_count);
const Place place = place_of(thread_index_in_simdgroup);
const int row = task.first_row + 8 * int(simdgroup_index_in_threadgroup) + place.row;
const int group = heads / key_heads;
const uint worker = thread_index_in_threadgroup;
const float factor = scale[0];

Block keys[HEAD / 8], values[HEAD / 8], key_sums[HEAD / 8], value_sums[HEAD / 8];
load_row<HEAD>(keys, head_of(key, key_shape, key_strides, task.batch, task.head), row, place);
load_row<HEAD>(values, head_of(value, value_shape, value_strides, task.batch, task.head), row, place);
clear_row<HEAD>(key_sums);
clear_row<HEAD>(value_sums);

for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
  const auto queries = head_of(query, query_shape, query_strides, task.batch, head);
  const auto slopes = head_of(slope, slope_shape, slope_strides, task.batch, head);
  const auto masks = mask_of(mask, mask_shape, mask_strides, task.batch, head, query_count, key_count);
  for (int start = CAUSAL ? task.first_row : 0; start < query_count; start += TILE) {
    stage<TILE, HEAD>(query_tile, queries, start, worker);
    stage<TILE, HEAD>(slope_tile, slopes, start, worker);
    if (worker < uint(TILE * STATISTICS)) {
      statistics_tile[worker] =
          statistics[statistics_at(task.batch, head, heads, query_count, start) + worker];
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    for (int first = 0; first < TILE; first += 8) {
      Block products = dot_products<HEAD>(keys, query_tile, first, place);
      Block by_weight = dot_products<HEAD>(values, slope_tile, first, place);
      float weights[2], by_score[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = first + place.column + i, at = column * STATISTICS;
        const float score =
            masked<MASK, CAUSAL>(products.thread_elements()[i] * factor, masks, start + column, row);
        weights[i] = weight_of(score, statistics_tile[at], statistics_tile[at + 1]);
        by_score[i] = weights[i] * (by_weight.thread_elements()[i] - statistics_tile[at + 2]) * factor;
      }
      add_weighted<HEAD>(key_sums, block_of(by_score[0], by_score[1]), query_tile, first, place);
      add_weighted<HEAD>(value_sums, block_of(weights[0], weights[1]), slope_tile, first, place);
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
}

if (row < key_count) {
  const long packed_row = (long(task.batch) * key_heads + task.head) * key_count + row;
  store_row<HEAD>(by_key + packed_row * key_shape[3], key_shape[3], key_sums, place);
  store_row<HEAD>(by_value + packed_row * value_shape[3], value_shape[3], value_sums, place);
}

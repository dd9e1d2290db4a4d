// dQ = dS K, for ROWS queries of one head.
using namespace ort_mlx;
threadgroup float key_tile[TILE * (HEAD + GAP)];
threadgroup float value_tile[TILE * (HEAD + GAP)];

const int heads = query_shape[1], query_count = query_shape[2];
const Task task = task_of(threadgroup_position_in_grid.x, heads, query_count);
const Place place = place_of(thread_index_in_simdgroup);
const int row = task.first_row + 8 * int(simdgroup_index_in_threadgroup) + place.row;
const int key_head = task.head / (heads / key_shape[1]);
const auto keys = head_of(key, key_shape, key_strides, task.batch, key_head);
const auto values = head_of(value, value_shape, value_strides, task.batch, key_head);
const auto masks = mask_of(mask, mask_shape, mask_strides, task.batch, task.head, query_count, keys.rows);
const long at = statistics_at(task.batch, task.head, heads, query_count, row);
const float factor = scale[0], greatest = statistics[at], inverse_sum = statistics[at + 1],
            delta = statistics[at + 2];

Block queries[HEAD / 8], slopes[HEAD / 8], sums[HEAD / 8];
load_row<HEAD>(queries, head_of(query, query_shape, query_strides, task.batch, task.head), row, place);
load_row<HEAD>(slopes, head_of(slope, slope_shape, slope_strides, task.batch, task.head), row, place);
clear_row<HEAD>(sums);

for (int start = 0; start < keys_seen<CAUSAL>(task, keys.rows); start += TILE) {
  stage<TILE, HEAD>(key_tile, keys, start, thread_index_in_threadgroup);
  stage<TILE, HEAD>(value_tile, values, start, thread_index_in_threadgroup);
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (int first = 0; first < TILE; first += 8) {
    Block products = dot_products<HEAD>(queries, key_tile, first, place);
    Block by_weight = dot_products<HEAD>(slopes, value_tile, first, place);
    float by_score[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float score = masked<MASK, CAUSAL>(products.thread_elements()[i] * factor, masks, row,
                                               start + first + place.column + i);
      by_score[i] =
          weight_of(score, greatest, inverse_sum) * (by_weight.thread_elements()[i] - delta) * factor;
    }
    add_weighted<HEAD>(sums, block_of(by_score[0], by_score[1]), key_tile, first, place);
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

if (row < query_count) {
  const long packed_row = (long(task.batch) * heads + task.head) * query_count + row;
  store_row<HEAD>(by_query + packed_row * keys.columns, keys.columns, sums, place);
}

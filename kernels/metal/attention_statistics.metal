// The greatest score and the sum are kept apart: added into a log-sum-exp, a mask of the lowest float would
// absorb the sum.
using namespace ort_mlx;
threadgroup float key_tile[TILE * (HEAD + GAP)];

const int heads = query_shape[1], query_count = query_shape[2];
const Task task = task_of(threadgroup_position_in_grid.x, heads, query_count);
const Place place = place_of(thread_index_in_simdgroup);
const int row = task.first_row + 8 * int(simdgroup_index_in_threadgroup) + place.row;
const auto keys = head_of(key, key_shape, key_strides, task.batch, task.head / (heads / key_shape[1]));
const auto masks = mask_of(mask, mask_shape, mask_strides, task.batch, task.head, query_count, keys.rows);
const float factor = scale[0];

Block queries[HEAD / 8];
load_row<HEAD>(queries, head_of(query, query_shape, query_strides, task.batch, task.head), row, place);

float greatest = -INFINITY, sum = 0.0f;
for (int start = 0; start < keys_seen<CAUSAL>(task, keys.rows); start += TILE) {
  stage<TILE, HEAD>(key_tile, keys, start, thread_index_in_threadgroup);
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (int first = 0; first < TILE; first += 8) {
    Block products = dot_products<HEAD>(queries, key_tile, first, place);
    const int column = start + first + place.column;
    const float left = masked<MASK, CAUSAL>(products.thread_elements()[0] * factor, masks, row, column);
    const float right = masked<MASK, CAUSAL>(products.thread_elements()[1] * factor, masks, row, column + 1);
    const float raised = metal::fmax(greatest, metal::fmax(left, right));
    const float shift = raised == -INFINITY ? 0.0f : raised;
    sum = sum * metal::exp(greatest - shift) + metal::exp(left - shift) + metal::exp(right - shift);
    greatest = raised;
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

const float of_row = greatest_of_row(greatest);
const float shift = of_row == -INFINITY ? 0.0f : of_row;
sum = sum_of_row(sum * metal::exp(greatest - shift));

const auto results = head_of(result, result_shape, result_strides, task.batch, task.head);
const auto slopes = head_of(slope, slope_shape, slope_strides, task.batch, task.head);
float delta = 0.0f;
for (int column = place.column / 2; column < results.columns; column += 4) {
  delta += element(results, row, column) * element(slopes, row, column);
}
delta = sum_of_row(delta);

if (place.column == 0) {
  const long at = statistics_at(task.batch, task.head, heads, query_count, row);
  statistics[at] = shift;
  statistics[at + 1] = sum == 0.0f ? 0.0f : 1.0f / sum;
  // Some forward passes give NaN for a query without a key.
  statistics[at + 2] = sum == 0.0f ? 0.0f : delta;
}

// Splits [batch, token, heads * HEAD] into heads, and turns the first PAIRS pairs of each query and key. `rows` has
// all keys and then all values. One thread moves each pair.
using namespace ort_mlx;
const uint sequences = uint(query_shape[0]), tokens = uint(query_shape[1]);
const uint task = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
const uint pair = task % (HEAD / 2), head = task / (HEAD / 2) % (HEADS + 2 * KEY_HEADS);
const uint place = task / (HEAD / 2) / (HEADS + 2 * KEY_HEADS), sequence = place / tokens, token = place % tokens;
if (sequence >= sequences) return;

const bool is_query = head < HEADS, is_value = head >= HEADS + KEY_HEADS, is_turned = int(pair) < PAIRS;
const uint own_head = head - (is_query ? 0 : HEADS) - (is_value ? KEY_HEADS : 0);
const uint first = is_turned && !INTERLEAVED ? pair : 2 * pair;
const uint second = first + (is_turned && !INTERLEAVED ? PAIRS : 1);
const uint start = (PACKED ? head : own_head) * HEAD;

float a, b;
if (PACKED || is_query) {
  a = element_of(query, query_strides, sequence, token, start + first);
  b = element_of(query, query_strides, sequence, token, start + second);
} else if (is_value) {
  a = element_of(value, value_strides, sequence, token, start + first);
  b = element_of(value, value_strides, sequence, token, start + second);
} else {
  a = element_of(key, key_strides, sequence, token, start + first);
  b = element_of(key, key_strides, sequence, token, start + second);
}
if (is_turned && !is_value) {
  const uint table = cosines_shape[0] == 1 ? 0 : sequence;
  const float cosine = element_of(cosines, cosines_strides, table, token, pair);
  const float sine = element_of(sines, sines_strides, table, token, pair);
  const float turned = a * cosine - b * sine;
  b = a * sine + b * cosine;
  a = turned;
}

const uint matrix = is_query ? sequence * HEADS : (sequence + (is_value ? sequences : 0)) * KEY_HEADS;
device T* to = (is_query ? queries : rows) + ((matrix + own_head) * tokens + token) * HEAD;
to[first] = T(a);
to[second] = T(b);

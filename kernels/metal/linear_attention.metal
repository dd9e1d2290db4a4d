// A threadgroup has COLUMNS columns of one head's state, in registers, and eight lanes share a column. The
// tokens come through threadgroup memory, CHUNK at a time.
using namespace ort_mlx;
constexpr int PARTS = 8, COLUMNS = THREADS / PARTS, PADDED = (DEPTH + 31) / 32 * 32, OWN = PADDED / PARTS;
constexpr int READERS = QUERY_HEADS > HEADS ? QUERY_HEADS / HEADS : 1, STRIPS = (WIDTH + COLUMNS - 1) / COLUMNS;
constexpr int FADES = DECAYS > HEADS ? PADDED : 1;
threadgroup float keys[CHUNK * PADDED], queries[READERS * CHUNK * PADDED], fades[CHUNK * FADES];
threadgroup float values[CHUNK * COLUMNS], rates[CHUNK];

const int length = int(numbers[0]), worker = thread_index_in_threadgroup, part = worker % PARTS;
const int state_index = threadgroup_position_in_grid.x / STRIPS, head = state_index % HEADS;
const int first_column = threadgroup_position_in_grid.x % STRIPS * COLUMNS, column = first_column + worker / PARTS;
const int key_head = head * KEY_HEADS / HEADS, first_query_head = head * QUERY_HEADS / HEADS;

// A lane's rows are four neighbours in each 32.
float state[OWN];
#pragma unroll
for (int i = 0; i < OWN; ++i) {
  const int row = i / 4 * 32 + 4 * part + i % 4;
  state[i] = row < DEPTH && column < WIDTH ? float(past[(state_index * DEPTH + row) * WIDTH + column]) : 0.0f;
}

for (int start = 0; start < length; start += CHUNK) {
  const int first = state_index / HEADS * length + start, count = length - start < CHUNK ? length - start : CHUNK;
  for (int at = worker; at < count * PADDED; at += THREADS) {
    const int token = first + at / PADDED, row = at % PADDED;
    keys[at] = row < DEPTH ? float(k[(token * KEY_HEADS + key_head) * DEPTH + row]) : 0.0f;
#pragma unroll
    for (int reader = 0; reader < READERS; ++reader) {
      const int from = (token * QUERY_HEADS + first_query_head + reader) * DEPTH + row;
      queries[reader * CHUNK * PADDED + at] = row < DEPTH ? float(q[from]) : 0.0f;
    }
    if (FADES > 1) {
      fades[at] = row < DEPTH ? metal::precise::exp(float(decay[(token * HEADS + head) * DEPTH + row])) : 0.0f;
    }
  }
  for (int at = worker; at < count * COLUMNS; at += THREADS) {
    const int token = first + at / COLUMNS, place = first_column + at % COLUMNS;
    values[at] = place < WIDTH ? float(v[(token * HEADS + head) * WIDTH + place]) : 0.0f;
  }
  if (worker < count) {
    const int token = first + worker;
    if (DECAYS == HEADS) fades[worker] = metal::precise::exp(float(decay[token * HEADS + head]));
    if (RATES > 0) rates[worker] = float(rate[token * RATES + head * RATES / HEADS]);
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);

  for (int token = 0; token < count; ++token) {
    const int own = token * PADDED + 4 * part;
    float key[OWN], recalled[4] = {};
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int at = own + i / 4 * 32 + i % 4;
      key[i] = keys[at];
      if (DECAYS > 0) state[i] *= fades[FADES > 1 ? at : token];
      recalled[i % 4] += key[i] * state[i];
    }
    float written = values[token * COLUMNS + worker / PARTS];
    if (RATES > 0) {
      written -= sum_of_neighbours<PARTS>((recalled[0] + recalled[1]) + (recalled[2] + recalled[3]));
      written *= rates[token];
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) state[i] += key[i] * written;
#pragma unroll
    for (int reader = 0; reader < READERS; ++reader) {
      float read[4] = {};
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        read[i % 4] += queries[reader * CHUNK * PADDED + own + i / 4 * 32 + i % 4] * state[i];
      }
      const float sum = sum_of_neighbours<PARTS>((read[0] + read[1]) + (read[2] + read[3]));
      const int to = (((first + token) * HEADS + head) * READERS + reader) * WIDTH + column;
      if (part == 0 && column < WIDTH) y[to] = T(sum * numbers[1]);
    }
  }
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

#pragma unroll
for (int i = 0; i < OWN; ++i) {
  const int row = i / 4 * 32 + 4 * part + i % 4;
  if (row < DEPTH && column < WIDTH) present[(state_index * DEPTH + row) * WIDTH + column] = S(state[i]);
}

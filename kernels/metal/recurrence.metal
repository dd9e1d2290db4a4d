// A threadgroup walks ROWS sequences of one direction, with their states in its memory. Each step reads the
// hidden state from one buffer and writes the other.
using namespace ort_mlx;
constexpr int GATES = CELL == PLAIN ? 1 : CELL >= LSTM ? 4 : 3, WIDTH = (HIDDEN + 3) / 4 * 4;
// A GRU that resets first needs a second round, for the product with its reset state.
constexpr bool TWO_ROUNDS = CELL == GRU_RESET_BEFORE;
threadgroup float buffers[2 * ROWS * WIDTH];
// An LSTM's cell state, or such a GRU's update gate.
threadgroup float kept[ROWS * WIDTH];

const int steps = sizes[0], batch = sizes[1], first_step = sizes[2], teams = (batch + ROWS - 1) / ROWS;
const int direction = threadgroup_position_in_grid.x / teams;
const int first_sequence = threadgroup_position_in_grid.x % teams * ROWS;
const int worker = thread_index_in_threadgroup, part = worker % PARTS;
const int first_state = (direction * batch + first_sequence) * HIDDEN;
for (int at = worker; at < ROWS * WIDTH; at += GROUP) {
  const bool exists = first_sequence + at / WIDTH < batch && at % WIDTH < HIDDEN;
  const int from = first_state + at / WIDTH * HIDDEN + at % WIDTH;
  buffers[at] = exists ? first_hidden[from] : 0.0f;
  buffers[ROWS * WIDTH + at] = 0;
  kept[at] = exists && CELL >= LSTM ? first_cell[from] : 0.0f;
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);

const bool has_sequence = part < ROWS && first_sequence + part < batch;
const int length = has_sequence ? lengths[first_sequence + part] - first_step : 0;
const float clip = numbers[6];
int now = 0;
for (int step = 0; step < steps; ++step) {
  const int row = (direction * steps + step) * batch + first_sequence + part, other = ROWS * WIDTH - now;
#pragma unroll
  for (int round = 0; round <= int(TWO_ROUNDS); ++round) {
    for (int first_unit = 0; first_unit < HIDDEN; first_unit += GROUP / PARTS) {
      // Lanes without a unit repeat the last one's sums, since a SIMD group shuffles as a whole.
      const int place = first_unit + worker / PARTS, unit = place < HIDDEN ? place : HIDDEN - 1;
      const bool finishes = has_sequence && place < HIDDEN;
      float given[4] = {}, state_bias[4] = {}, sums[4] = {};
#pragma unroll
      for (int gate = 0; gate < GATES; ++gate) {
        const int at = (2 * direction * GATES + gate) * HIDDEN + unit;
        if (finishes) given[gate] = products[(row * GATES + gate) * HIDDEN + unit] + bias[at];
        if (finishes) state_bias[gate] = bias[at + GATES * HIDDEN];
      }
      const device float* own_weights = weights + (direction * GATES * HIDDEN + unit) * HIDDEN;
      if (round == 0) {
        recur<TWO_ROUNDS ? 2 : GATES, HIDDEN, WIDTH, ROWS>(own_weights, buffers + now, part, sums);
      } else {
        recur<1, HIDDEN, WIDTH, ROWS>(own_weights + 2 * HIDDEN * HIDDEN, buffers + other, part, sums + 2);
      }
      if (!finishes) continue;

      const int own = part * WIDTH + unit;
      const float hidden = buffers[now + own];
      float gates[4], next;
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) gates[gate] = given[gate] + (sums[gate] + state_bias[gate]);
      if (CELL >= LSTM) {
        const float cell = kept[own];
        const device float* own_peepholes = peepholes + (PEEPHOLES ? 3 * direction * HIDDEN + unit : 0);
        if (PEEPHOLES) gates[0] += cell * own_peepholes[0], gates[2] += cell * own_peepholes[2 * HIDDEN];
        const float admit = activate<F>(limited(gates[0], -clip, clip), numbers);
        const float forget =
            CELL == LSTM_COUPLED ? 1 - admit : activate<F>(limited(gates[2], -clip, clip), numbers);
        const float changed = cell * forget + admit * activate<G>(limited(gates[3], -clip, clip), numbers + 2);
        if (PEEPHOLES) gates[1] += changed * own_peepholes[HIDDEN];
        next = activate<F>(limited(gates[1], -clip, clip), numbers) * activate<H>(changed, numbers + 4);
        if (step < length) kept[own] = changed;
      } else if (CELL == PLAIN) {
        next = activate<F>(limited(gates[0], -clip, clip), numbers);
      } else {
        const float update = round == 1 ? kept[own] : activate<F>(limited(gates[0], -clip, clip), numbers);
        if (round == 0) {
          const float reset = activate<F>(limited(gates[1], -clip, clip), numbers);
          if (TWO_ROUNDS) {
            kept[own] = update, buffers[other + own] = reset * hidden;
            continue;
          }
          gates[2] = given[2] + reset * (sums[2] + state_bias[2]);
        }
        const float candidate = activate<G>(limited(gates[2], -clip, clip), numbers + 2);
        next = (hidden - candidate) * update + candidate;
      }
      buffers[(TWO_ROUNDS ? now : other) + own] = step < length ? next : hidden;
      y[row * HIDDEN + unit] = step < length ? next : 0.0f;
    }
    threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
  now = TWO_ROUNDS ? now : other;
}

for (int at = worker; at < ROWS * HIDDEN && first_sequence + at / HIDDEN < batch; at += GROUP) {
  const int own = at / HIDDEN * WIDTH + at % HIDDEN;
  last_hidden[first_state + at] = buffers[now + own];
  last_cell[first_state + at] = kept[own];
}

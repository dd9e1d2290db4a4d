// The parts of a recurrent layer's step. Eight lanes share a hidden unit, and each takes an eighth of its sums.

namespace ort_mlx {

constant constexpr int PARTS = 8;
// As `Cell::code` has them.
constant constexpr int PLAIN = 0, GRU_RESET_AFTER = 1, GRU_RESET_BEFORE = 2, LSTM = 3, LSTM_COUPLED = 4;

// NaN stays NaN.
inline float limited(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// KIND is as `GateFunction::code` has it, and `numbers` holds its alpha and beta.
template <int KIND>
inline float activate(float x, const device float* numbers) {
  const float alpha = numbers[0], beta = numbers[1];
  switch (KIND) {
    case 0: return 1.0f / (1.0f + metal::precise::exp(-x));
    case 1: return metal::precise::tanh(x);
    case 2: return x < 0 ? 0.0f : x;
    case 3: return x / (1.0f + metal::fabs(x));
    case 4: return (x < 0 ? 0.0f : x) + metal::precise::log(1.0f + metal::precise::exp(-metal::fabs(x)));
    case 5: return x < 0 ? alpha * x : x;
    case 6: return x > alpha ? x : 0.0f;
    case 7: return x < 0 ? alpha * (metal::precise::exp(x) - 1.0f) : x;
    case 8: return alpha * x + beta;
    case 9: return alpha * metal::precise::tanh(beta * x);
    default: return limited(alpha * x + beta, 0.0f, 1.0f);
  }
}

// Multiplies ROWS states, each WIDTH apart, with a unit's row of weights in each of COUNT gates. The lane of
// part r gets the sums of state r.
template <int COUNT, int HIDDEN, int WIDTH, int ROWS, typename Shared>
inline void recur(const device float* weights, Shared states, int part, thread float* own) {
  float sums[ROWS][COUNT] = {};
#pragma unroll 2
  for (int at = 4 * part; at < HIDDEN; at += 4 * PARTS) {
    float four[COUNT][4];
#pragma unroll
    for (int gate = 0; gate < COUNT; ++gate) {
      load_up_to_four(weights + gate * HIDDEN * HIDDEN + at, four[gate], HIDDEN % 4 == 0 ? 4 : HIDDEN - at);
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float state = states[row * WIDTH + at + i];
#pragma unroll
        for (int gate = 0; gate < COUNT; ++gate) sums[row][gate] += four[gate][i] * state;
      }
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int gate = 0; gate < COUNT; ++gate) {
      const float sum = sum_of_neighbours<PARTS>(sums[row][gate]);
      own[gate] = row == 0 || row == part ? sum : own[gate];
    }
  }
}

}  // namespace ort_mlx

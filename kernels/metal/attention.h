// What the three passes of attention's gradient share. A threadgroup keeps ROWS rows of one side in
// registers, eight to a SIMD group, and streams the other side through threadgroup memory, TILE rows at a
// time. Rows are padded with zeros to HEAD elements, and so are missing rows.

namespace ort_mlx {

constant constexpr int ROWS = 8 * SIMDGROUPS;
// For each query: its greatest score, one over its sum of exponentials (0 if it has no key), and Delta.
constant constexpr int STATISTICS = 3;
// Spare elements after each row of a tile, which spread its columns over the memory banks.
constant constexpr int GAP = 4;

typedef metal::simdgroup_float8x8 Block;

// A lane holds two elements of an 8 x 8 block: this one, and the next in its row.
struct Place {
  int row, column;
};

inline Place place_of(uint lane) {
  Place place = {int((lane >> 2 & 4) | (lane >> 1 & 3)), int((lane >> 1 & 4) | (lane << 1 & 2))};
  return place;
}

inline Block block_of(float first, float second) {
  Block block = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  block.thread_elements()[0] = first;
  block.thread_elements()[1] = second;
  return block;
}

// Four lanes share a row, and their numbers differ in these two bits.
inline float sum_of_row(float value) {
  value += metal::simd_shuffle_xor(value, 1);
  return value + metal::simd_shuffle_xor(value, 8);
}

inline float greatest_of_row(float value) {
  value = metal::fmax(value, metal::simd_shuffle_xor(value, 1));
  return metal::fmax(value, metal::simd_shuffle_xor(value, 8));
}

// One threadgroup's share of [batch, heads, length].
struct Task {
  int batch, head, first_row;
};

inline int tiles_of(int length) { return (length - 1) / ROWS + 1; }

inline Task task_of(uint group, int heads, int length) {
  const int tiles = tiles_of(length);
  Task task = {int(group) / tiles / heads, int(group) / tiles % heads, int(group) % tiles * ROWS};
  return task;
}

// Each head's statistics are padded to whole threadgroups.
inline long statistics_at(int batch, int head, int heads, int queries, int row) {
  return ((long(batch) * heads + head) * tiles_of(queries) * ROWS + row) * STATISTICS;
}

// One head of a strided array.
template <typename Pointer>
struct Matrix {
  Pointer data;
  long row_step, column_step;
  int rows, columns;
};

template <typename Pointer, typename Sizes, typename Steps>
inline Matrix<Pointer> head_of(Pointer data, Sizes sizes, Steps steps, int batch, int head) {
  Matrix<Pointer> matrix = {data + batch * long(steps[0]) + head * long(steps[1]), long(steps[2]),
                            long(steps[3]), sizes[2], sizes[3]};
  return matrix;
}

// The same for a mask, whose axes of length 1 are repeated.
template <typename Pointer, typename Sizes, typename Steps>
inline Matrix<Pointer> mask_of(Pointer data, Sizes sizes, Steps steps, int batch, int head, int queries,
                               int keys) {
  Matrix<Pointer> mask = head_of(data, sizes, steps, sizes[0] == 1 ? 0 : batch, sizes[1] == 1 ? 0 : head);
  Matrix<Pointer> repeated = {mask.data, mask.rows == 1 ? 0 : mask.row_step,
                              mask.columns == 1 ? 0 : mask.column_step, queries, keys};
  return repeated;
}

template <typename Pointer>
inline float element(Matrix<Pointer> matrix, int row, int column) {
  if (row >= matrix.rows || column >= matrix.columns) return 0.0f;
  return float(matrix.data[row * matrix.row_step + column * matrix.column_step]);
}

template <int HEAD, typename Pointer>
inline void load_row(thread Block* blocks, Matrix<Pointer> matrix, int row, Place place) {
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) {
    blocks[i] =
        block_of(element(matrix, row, 8 * i + place.column), element(matrix, row, 8 * i + place.column + 1));
  }
}

template <int HEAD>
inline void clear_row(thread Block* blocks) {
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) blocks[i] = block_of(0.0f, 0.0f);
}

// `to` is a packed row of `columns` elements.
template <int HEAD, typename T>
inline void store_row(device T* to, int columns, thread Block* blocks, Place place) {
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) {
    const int column = 8 * i + place.column;
    if (column < columns) to[column] = T(blocks[i].thread_elements()[0]);
    if (column + 1 < columns) to[column + 1] = T(blocks[i].thread_elements()[1]);
  }
}

template <int TILE, int HEAD, typename Tile, typename Pointer>
inline void stage(Tile tile, Matrix<Pointer> matrix, int first_row, uint worker) {
  for (int i = int(worker); i < TILE * HEAD; i += THREADS) {
    tile[i / HEAD * (HEAD + GAP) + i % HEAD] = element(matrix, first_row + i / HEAD, i % HEAD);
  }
}

// The dot product of each of the SIMD group's rows with each of the tile's eight from `first` on.
template <int HEAD, typename Tile>
inline Block dot_products(thread Block* blocks, Tile tile, int first, Place place) {
  const int at = (first + place.column) * (HEAD + GAP) + place.row;
  Block sum = block_of(0.0f, 0.0f);
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) {
    Block turned = block_of(tile[at + 8 * i], tile[at + 8 * i + HEAD + GAP]);
    metal::simdgroup_multiply_accumulate(sum, blocks[i], turned, sum);
  }
  return sum;
}

// Adds those eight rows of the tile, weighted, to each of the SIMD group's rows.
template <int HEAD, typename Tile>
inline void add_weighted(thread Block* blocks, Block weights, Tile tile, int first, Place place) {
  const int at = (first + place.row) * (HEAD + GAP) + place.column;
#pragma unroll
  for (int i = 0; i < HEAD / 8; ++i) {
    Block rows = block_of(tile[at + 8 * i], tile[at + 8 * i + 1]);
    metal::simdgroup_multiply_accumulate(blocks[i], weights, rows, blocks[i]);
  }
}

// MASK is 0 for none, 1 for a boolean one and 2 for an additive one.
template <int MASK, bool CAUSAL, typename Pointer>
inline float masked(float score, Matrix<Pointer> mask, int query, int key) {
  if (query >= mask.rows || key >= mask.columns || (CAUSAL && key > query)) return -INFINITY;
  if (MASK == 0) return score;
  const float given = element(mask, query, key);
  return MASK == 2 ? score + given : (given != 0.0f ? score : -INFINITY);
}

// The passes can round a score differently, which must not lift it above the greatest.
inline float weight_of(float score, float greatest, float inverse_sum) {
  return metal::exp(score > greatest ? 0.0f : score - greatest) * inverse_sum;
}

// How many keys a threadgroup's queries can see.
template <bool CAUSAL>
inline int keys_seen(Task task, int keys) {
  return CAUSAL && keys - task.first_row > ROWS ? task.first_row + ROWS : keys;
}

}  // namespace ort_mlx

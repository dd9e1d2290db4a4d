// For inner > 1, and for short rows. One thread walks each run, and neighbouring threads have neighbouring
// columns.
using namespace ort_mlx;
const Scan scan = read_scan(sizes);
const uint task = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
if (task >= scan.outer * scan.runs * scan.inner) return;

const uint column = task / (scan.inner * scan.runs) * scan.length * scan.inner + task % scan.inner;
const uint begin = task / scan.inner % scan.runs * scan.run;
const uint end = end_of_run(scan, begin);
A carry = !TOTALS && scan.runs > 1 ? before[task] : A(0);

// Four loads are under way before the first is needed.
for (uint first = begin; first < end; first += 4) {
  uint places[4];
  A four[4];
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    places[i] = column + (scan.reverse ? scan.length - 1 - first - i : first + i) * scan.inner;
    four[i] = first + i < end ? A(x[places[i]]) : A(0);
  }
  carry = scan_four(four, carry, scan.exclusive);
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    if (!TOTALS && first + i < end) y[places[i]] = R(four[i]);
  }
}

if (TOTALS) y[task] = R(carry);

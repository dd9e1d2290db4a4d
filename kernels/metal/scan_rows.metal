// For inner = 1. One SIMD group walks each run, four neighbours to a lane.
using namespace ort_mlx;
const Scan scan = read_scan(sizes);
const uint lane = thread_index_in_simdgroup;
const uint task = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
if (task >= scan.outer * scan.runs) return;

const uint row = task / scan.runs * scan.length;
const uint begin = task % scan.runs * scan.run;
const uint end = end_of_run(scan, begin);
A carry = !TOTALS && scan.runs > 1 ? before[task] : A(0);

for (uint step = begin; step < end; step += 4 * LANES) {
  const uint first = step + 4 * lane;
  const bool whole = first + 4 <= end;
  const uint lowest = row + (scan.reverse ? scan.length - 4 - first : first);
  A four[4];
  if (whole) {
    load_four(x + lowest, four);
    if (scan.reverse) mirror_four(four);
  } else {
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      four[i] = first + i < end ? A(x[lowest + (scan.reverse ? 3 - i : i)]) : A(0);
    }
  }
  const A own = four[0] + four[1] + four[2] + four[3];
  if (TOTALS) {
    carry += own;
    continue;
  }

  scan_four(four, A(carry + sum_of_earlier_lanes(own)), scan.exclusive);
  carry += sum_of_lanes(own);
  if (whole) {
    if (scan.reverse) mirror_four(four);
    store_four(y + lowest, four);
  } else {
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      if (first + i < end) y[lowest + (scan.reverse ? 3 - i : i)] = R(four[i]);
    }
  }
}

if (TOTALS) {
  carry = sum_of_lanes(carry);
  if (lane == 0) y[task] = R(carry);
}

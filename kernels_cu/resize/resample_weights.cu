// Writes the tables of weights for every stage of a resize, ahead of resample.cu.
//
// A block owns one part of one table. Bound by the launch.
//
// Compile-time: what the header lists.
#include "resize/resample_writer.cuh"

struct Task {
  Axis axis;
  Table table;
  int64 totals;  // where resample_totals.cu left the windows' sums, in bytes, or -1
  int32 of_rows;
  int32 first_block;
};

struct Tasks {
  Task tasks[3];
};

template <bool OF_ROWS>
__device__ __forceinline__ void write_part(const Task& task, char* memory) {
  const int index = blockIdx.x - task.first_block;
  const Writer<OF_ROWS> writer = {
      task.axis, task.table, {task.table, memory, index, OF_ROWS}, index};
  writer.clear();
  __syncthreads();
  writer.find_inputs();
  __syncthreads();
  writer.write(TRANSPOSED && task.totals >= 0 ? (const double*)(memory + task.totals) : nullptr);
}

extern "C" __global__ void __launch_bounds__(512)
    resample_weights(const __grid_constant__ Tasks p, char* memory) {
  const int block = blockIdx.x;
  const Task& task = p.tasks[(block >= p.tasks[1].first_block) + (block >= p.tasks[2].first_block)];
  task.of_rows ? write_part<true>(task, memory) : write_part<false>(task, memory);
}

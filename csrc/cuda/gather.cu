// Copies from pinned host memory to the GPU, in one launch and without a host sync.
//
// Neighbouring threads read neighbouring 16 bytes, so that PCIe sees whole packets. All sizes are
// in those units. The tests also compile this file for the CPU, so it uses no shared memory.

// A block takes one channel of one segment: its scales and its first planes, which are one run.
// planes is [segments, heads * dim, record], and out is [segments, heads, room].
extern "C" __global__ void gather_planes(const uint4* planes, const unsigned char* depths,
                                         const int* offsets, uint4* out, long long dim,
                                         long long room, long long scales, long long plane) {
  const long long segment = blockIdx.x, channel = blockIdx.y, channels = gridDim.y;
  const long long size = depths[channel] ? scales + depths[channel] * plane : 0;
  const uint4* from = planes + (segment * channels + channel) * (scales + 4 * plane);
  uint4* to = out + (segment * channels + channel) / dim * room + offsets[channel] / 16;
  for (long long i = threadIdx.x; i < size; i += blockDim.x) to[i] = from[i];
}

// rows is [tokens, heads, row], chosen is [heads, count], and out is [heads, count, row].
extern "C" __global__ void gather_rows(const uint4* rows, const int* chosen, uint4* out,
                                       long long heads, long long count, long long row) {
  const long long unit = blockIdx.x * (long long)blockDim.x + threadIdx.x, index = unit / row;
  if (index >= heads * count) return;
  out[unit] = rows[(chosen[index] * heads + index / count) * row + unit % row];
}

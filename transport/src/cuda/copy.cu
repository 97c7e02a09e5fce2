// Gathers or scatters many strided pieces in one launch. After a change, run build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Up to three dimensions of equal runs, outermost first. It must match `Tile` in tile.rs.
struct Tile {
    u64 from, to;
    i64 from_stride[3], to_stride[3];
    u32 count[3];
    u32 run;
};

// Few blocks run, so each thread keeps several loads in flight.
#define IN_FLIGHT 4

template <typename Word, bool strided>
__device__ __forceinline__ void move(const Tile& tile) {
    const u32 words_per_run = tile.run / sizeof(Word);
    const u32 words = words_per_run * tile.count[0] * tile.count[1] * tile.count[2];
    for (u32 first = threadIdx.x; first < words; first += IN_FLIGHT * blockDim.x) {
        Word values[IN_FLIGHT];
        u64 targets[IN_FLIGHT];
#pragma unroll
        for (u32 k = 0; k < IN_FLIGHT; ++k) {
            u32 word = first + k * blockDim.x;
            if (word >= words) break;
            u64 from = tile.from, to = tile.to;
            if (strided) {
                const u32 run = word / words_per_run, row = run / tile.count[2];
                const i64 inner = run % tile.count[2], middle = row % tile.count[1], outer = row / tile.count[1];
                from += outer * tile.from_stride[0] + middle * tile.from_stride[1] + inner * tile.from_stride[2];
                to += outer * tile.to_stride[0] + middle * tile.to_stride[1] + inner * tile.to_stride[2];
                word %= words_per_run;
            }
            values[k] = reinterpret_cast<const Word*>(from)[word];
            targets[k] = to + word * sizeof(Word);
        }
#pragma unroll
        for (u32 k = 0; k < IN_FLIGHT; ++k) {
            if (first + k * blockDim.x < words) *reinterpret_cast<Word*>(targets[k]) = values[k];
        }
    }
}

extern "C" __global__ void __launch_bounds__(256) copy_tiles(const Tile* tiles, u32 tile_count) {
    // Each tile is fetched once for the whole block.
    __shared__ Tile tile;
    for (u32 index = blockIdx.x; index < tile_count; index += gridDim.x) {
        __syncthreads();
        if (threadIdx.x < sizeof(Tile) / sizeof(u64)) {
            reinterpret_cast<u64*>(&tile)[threadIdx.x] = reinterpret_cast<const u64*>(tiles + index)[threadIdx.x];
        }
        __syncthreads();

        u64 alignment = tile.from | tile.to | tile.run;
        for (int dim = 0; dim < 3; ++dim) alignment |= tile.from_stride[dim] | tile.to_stride[dim];
        const bool one_run = tile.count[0] * tile.count[1] * tile.count[2] == 1;
        if (alignment % 16 == 0 && one_run) move<uint4, false>(tile);
        else if (alignment % 16 == 0) move<uint4, true>(tile);
        else if (alignment % 4 == 0) move<u32, true>(tile);
        else if (alignment % 2 == 0) move<unsigned short, true>(tile);
        else move<unsigned char, true>(tile);
    }
}

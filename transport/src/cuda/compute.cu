// Converts, quantises, checksums and patches tensors within GPU memory. The arithmetic is that of the tensor crate, bit for
// bit. After a change, run build_ptx.py.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// These three must match `Step`, `Operation` and `Float` in compute/step.rs.
struct Step {
    u64 from, to, extra, pitch;
    u32 count, rows, inner;
    u8 operation, from_type, to_type, size;
};
enum { CONVERT, QUANTIZE, DEQUANTIZE, DIGEST, SCATTER, QUANTIZE_ROWS, DEQUANTIZE_ROWS };
enum { F32, BF16, F16 };

#define THREADS 256
#define WARP 32
#define ROW_SCALE_BYTES 4
#define LARGEST 448.0f
#define REBIAS 120u

__device__ __forceinline__ float load(u64 base, u64 index, u32 type) {
    if (type == F32) return reinterpret_cast<const float*>(base)[index];
    const u16 bits = reinterpret_cast<const u16*>(base)[index];
    if (type == BF16) return __uint_as_float(u32(bits) << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ void store(u64 base, u64 index, u32 type, float value) {
    const u32 wide = __float_as_uint(value);
    u16 bits;
    if (type == F32) {
        reinterpret_cast<float*>(base)[index] = value;
        return;
    } else if (type == BF16) {
        bits = value != value ? wide >> 16 | 0x40 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    } else {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    }
    reinterpret_cast<u16*>(base)[index] = bits;
}

__device__ __forceinline__ u8 encode(float value) {
    const u32 sign = __float_as_uint(value) >> 24 & 0x80;
    const float magnitude = fminf(fabsf(value), LARGEST);
    const u32 bits = __float_as_uint(magnitude);
    if (value != value) return sign | 0x7f;
    if (magnitude < 1.0f / 64) return sign | __float2uint_rn(magnitude * 512);
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (REBIAS << 3));
}

__device__ __forceinline__ float decode(u32 value) {
    const u32 rest = value & 0x7f;
    const u32 bits = rest == 0x7f ? 0x7fc00000 : rest < 8 ? __float_as_uint(rest / 512.0f) : (rest + (REBIAS << 3)) << 20;
    return __uint_as_float(bits | (value & 0x80) << 24);
}

__device__ __forceinline__ u64 mix(u64 word, u64 position) {
    u64 mixed = word + (position + 1) * 0x9e3779b97f4a7c15ull;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9ull;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebull;
    return mixed ^ mixed >> 31;
}

// The largest or the sum of all threads' values.
template <bool largest>
__device__ __forceinline__ u64 reduce(u64 value) {
    __shared__ u64 values[THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            const u64 own = values[threadIdx.x], other = values[threadIdx.x + half];
            values[threadIdx.x] = largest ? max(own, other) : own + other;
        }
    }
    __syncthreads();
    return values[0];
}

__device__ __forceinline__ void convert(const Step& step) {
    // Each thread keeps several loads in flight.
    for (u32 first = threadIdx.x; first < step.count; first += 8 * THREADS) {
        float values[8];
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            if (first + k * THREADS < step.count) values[k] = load(step.from, first + k * THREADS, step.from_type);
        }
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            if (first + k * THREADS < step.count) store(step.to, first + k * THREADS, step.to_type, values[k]);
        }
    }
}

// A thread takes one column of every other row of a block, with several loads in flight.
template <typename Load, typename Use>
__device__ __forceinline__ void for_each_in_block(const Step& step, Load load, Use use) {
    const u32 column = threadIdx.x % 128;
    for (u32 first = threadIdx.x / 128; first < step.rows && column < step.count; first += 16) {
        float values[8];
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            if (first + 2 * k < step.rows) values[k] = load((first + 2 * k) * step.pitch + column);
        }
#pragma unroll
        for (u32 k = 0; k < 8; ++k) {
            if (first + 2 * k < step.rows) use((first + 2 * k) * step.pitch + column, values[k]);
        }
    }
}

__device__ __forceinline__ float scale_for(u32 largest) {
    const float scale = __fdiv_rn(__uint_as_float(largest), LARGEST);
    return scale > 0 ? scale : 1;
}

__device__ __forceinline__ void quantize(const Step& step) {
    const auto wide = [&](u64 index) { return load(step.from, index, step.from_type); };
    u32 largest = 0;
    for_each_in_block(step, wide, [&](u64, float value) { largest = max(largest, __float_as_uint(value) & 0x7fffffff); });
    const float scale = scale_for(u32(reduce<true>(largest)));
    if (threadIdx.x == 0) *reinterpret_cast<float*>(step.extra) = scale;
    u8* values = reinterpret_cast<u8*>(step.to);
    for_each_in_block(step, wide, [&](u64 index, float value) { values[index] = encode(__fdiv_rn(value, scale)); });
}

__device__ __forceinline__ void dequantize(const Step& step) {
    const float scale = *reinterpret_cast<const float*>(step.extra);
    const auto narrow = [&](u64 index) { return decode(reinterpret_cast<const u8*>(step.from)[index]); };
    for_each_in_block(step, narrow, [&](u64 index, float value) {
        store(step.to, index, step.to_type, __fmul_rn(value, scale));
    });
}

__device__ __forceinline__ u64 row_offset(const Step& step, u32 row) {
    return row / step.inner * step.pitch + row % step.inner * step.extra;
}

// A warp takes a row at a time.
__device__ __forceinline__ void quantize_rows(const Step& step) {
    const u32 lane = threadIdx.x % WARP;
    for (u32 row = threadIdx.x / WARP; row < step.rows; row += THREADS / WARP) {
        const u64 wide = step.from + row_offset(step, row);
        u8* narrow = reinterpret_cast<u8*>(step.to) + row * (u64(step.count) + ROW_SCALE_BYTES);
        u32 largest = 0;
#pragma unroll 4
        for (u32 index = lane; index < step.count; index += WARP) {
            largest = max(largest, __float_as_uint(load(wide, index, step.from_type)) & 0x7fffffff);
        }
        for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
            largest = max(largest, __shfl_xor_sync(0xffffffff, largest, distance));
        }
        const float scale = scale_for(largest);
        for (u32 index = lane; index < step.count; index += WARP) {
            narrow[index] = encode(__fdiv_rn(load(wide, index, step.from_type), scale));
        }
        if (lane < ROW_SCALE_BYTES) narrow[step.count + lane] = __float_as_uint(scale) >> 8 * lane;
    }
}

__device__ __forceinline__ void dequantize_rows(const Step& step) {
    for (u32 row = threadIdx.x / WARP; row < step.rows; row += THREADS / WARP) {
        const u64 wide = step.to + row_offset(step, row);
        const u8* narrow = reinterpret_cast<const u8*>(step.from) + row * (u64(step.count) + ROW_SCALE_BYTES);
        u32 scale = 0;
        for (u32 byte = 0; byte < ROW_SCALE_BYTES; ++byte) scale |= u32(narrow[step.count + byte]) << 8 * byte;
        for (u32 index = threadIdx.x % WARP; index < step.count; index += WARP) {
            store(wide, index, step.to_type, __fmul_rn(decode(narrow[index]), __uint_as_float(scale)));
        }
    }
}

__device__ __forceinline__ u64 digest(const Step& step) {
    const u32 aligned = step.from % 8 == 0 ? step.count / 8 : 0;
    u64 sum = 0;
#pragma unroll 8
    for (u32 word = threadIdx.x; word < aligned; word += THREADS) {
        sum += mix(reinterpret_cast<const u64*>(step.from)[word], step.extra + word);
    }
    for (u32 word = aligned + threadIdx.x; 8 * word < step.count; word += THREADS) {
        u64 value = 0;
        for (u32 byte = 0; byte < 8 && 8 * word + byte < step.count; ++byte) {
            value |= u64(reinterpret_cast<const u8*>(step.from)[8 * word + byte]) << 8 * byte;
        }
        sum += mix(value, step.extra + word);
    }
    return reduce<false>(sum);
}

__device__ __forceinline__ void scatter(const Step& step) {
    for (u32 index = threadIdx.x; index < step.count; index += THREADS) {
        u8* to = reinterpret_cast<u8*>(step.to + reinterpret_cast<const u64*>(step.extra)[index]);
        const u8* from = reinterpret_cast<const u8*>(step.from) + u64(index) * step.size;
        for (u32 byte = 0; byte < step.size; ++byte) to[byte] = from[byte];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) run_steps(const Step* steps, u32 count, u64* results) {
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
        const Step step = steps[index];
        u64 result = 0;
        switch (step.operation) {
            case CONVERT: convert(step); break;
            case QUANTIZE: quantize(step); break;
            case DEQUANTIZE: dequantize(step); break;
            case DIGEST: result = digest(step); break;
            case SCATTER: scatter(step); break;
            case QUANTIZE_ROWS: quantize_rows(step); break;
            case DEQUANTIZE_ROWS: dequantize_rows(step); break;
        }
        if (threadIdx.x == 0) results[index] = result;
    }
}

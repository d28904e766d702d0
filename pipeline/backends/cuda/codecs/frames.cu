// Put encoded chunks together: their streams, the numbers around those, and their checksums.

struct Range {
    const u8* source;
    i64 size;
    u8* target;
};

// One block copies each range.
extern "C" __global__ void copy_ranges(const Range* ranges) {
    __shared__ Range range;
    if (threadIdx.x == 0) range = ranges[blockIdx.x];
    __syncthreads();
    const u8* __restrict__ source = range.source;
    u8* __restrict__ target = range.target;
    const u32 size = range.size;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < size; i += THREADS) target[i] = source[i];
}

// A little-endian number of 32 bits, at any address.
struct Word {
    u8* target;
    i64 value;

    __device__ void write() const {
        for (int i = 0; i < 4; i++) target[i] = value >> 8 * i;
    }
};

extern "C" __global__ void write_words(const Word* words, i64 count) {
    const i64 number = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (number < count) Word(words[number]).write();
}

// CRC-32C. A checksum is a polynomial over GF(2), modulo Castagnoli's. Its top bit stands for 1,
// and each lower bit for the next power of x.

constexpr u32 CASTAGNOLI = 0x82f63b78, X_TO_THE_8 = 1 << 23;

__device__ u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? CASTAGNOLI : 0); }

__device__ u32 product(u32 a, u32 b) {
    u32 sum = 0;
    for (; a; a <<= 1, b = times_x(b)) sum ^= a >> 31 ? b : 0;
    return sum;
}

// What a checksum becomes if `count` zero bytes follow.
__device__ u32 after_zeros(u32 crc, u32 count) {
    for (u32 power = X_TO_THE_8; count; count >>= 1, power = product(power, power)) {
        if (count & 1) crc = product(power, crc);
    }
    return crc;
}

// One block writes each range's checksum to its target. A checksum is linear, so each thread finds
// that of its own part as if all other bytes were zero, and the block adds those up.
extern "C" __global__ void write_checksums(const Range* ranges) {
    __shared__ Range range;
    __shared__ u32 table[THREADS], sum;
    if (threadIdx.x == 0) range = ranges[blockIdx.x], sum = ~0u;
    table[threadIdx.x] = after_zeros(threadIdx.x, 1);
    __syncthreads();

    const u32 size = range.size, share = (size / THREADS + 8) / 8 * 8;
    const u32 first = min(threadIdx.x * share, size), last = min(first + share, size);
    u32 crc = threadIdx.x == 0 ? ~0u : 0;
    for (const u8 *at = range.source + first, *end = range.source + last; at < end;) {
        const int skew = (i64)at & 7, count = min((i64)8 - skew, (i64)(end - at));
        u64 bytes = *(const u64*)(at - skew) >> 8 * skew;
        for (int i = 0; i < count; i++, bytes >>= 8) crc = table[(crc ^ bytes) & 255] ^ crc >> 8;
        at += count;
    }
    atomicXor(&sum, after_zeros(crc, size - last));
    __syncthreads();
    if (threadIdx.x == 0) Word{range.target, sum}.write();
}

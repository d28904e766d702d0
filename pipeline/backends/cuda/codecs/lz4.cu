// LZ4's block format, with one warp for each stream.
//
// A stream is a series of sequences. Each has a token, some literal bytes, and a match, which
// repeats bytes from up to 65,535 back. The token holds both lengths, and a length that is too long
// for it goes on in further bytes. The last sequence has only literals.

struct Stream {
    const u8* source;
    i64 source_size;
    u8* target;
    i64 target_size;  // The kernel replaces it with the number of bytes written, or with FAILED.
};

constexpr int FAILED = -1;
constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr int SHORTEST_MATCH = 4, FARTHEST_MATCH = 65535;
constexpr int LAST_LITERALS = 5;  // A stream ends with at least this many,
constexpr int LAST_MATCH = 12;    // and no match starts closer to the end than this.

__device__ void copy(u8* target, const u8* __restrict__ source, int size) {
    int i = threadIdx.x;
    for (; i + 7 * WARP < size; i += 8 * WARP) {  // with eight loads in flight
        u8 bytes[8];
        for (int n = 0; n < 8; n++) bytes[n] = source[i + n * WARP];
        for (int n = 0; n < 8; n++) target[i + n * WARP] = bytes[n];
    }
#pragma unroll 1
    for (; i < size; i += WARP) target[i] = source[i];
}

// Decoding

// Add the bytes that continue a length. Return FAILED if they run off the input or exceed `most`.
__device__ int read_length(int length, const u8* in, int& at, int in_size, int most) {
    for (int more = length == 15 ? 255 : 0; more == 255; length += more) {
        if (at >= in_size || length > most) return FAILED;
        more = in[at++];
    }
    return length <= most ? length : FAILED;
}

// It accepts only streams that fill the output exactly and keep every rule of the format, so it
// accepts none that liblz4 would refuse. Each turn of the loop uses up input, so it always ends.
__device__ int decode(const u8* __restrict__ in, int in_size, u8* out, int out_size) {
    if (in_size == out_size) {  // This is how Blosc marks a stream that is stored as it is.
        copy(out, in, in_size);
        return out_size;
    }
    for (int at = 0, done = 0; at < in_size;) {
        const int token = in[at++];
        const int literals = read_length(token >> 4, in, at, in_size, out_size - done);
        if (literals == FAILED || literals > in_size - at) return FAILED;
        copy(out + done, in + at, literals);
        at += literals;
        done += literals;
        if (at == in_size) return done == out_size ? done : FAILED;

        if (in_size - at < 2 || out_size - done < LAST_MATCH) return FAILED;
        const int distance = in[at] | in[at + 1] << 8;
        at += 2;
        const int most = out_size - done - LAST_LITERALS - SHORTEST_MATCH;
        const int extra = read_length(token & 15, in, at, in_size, most);
        if (extra == FAILED || distance == 0 || distance > done) return FAILED;
        // A match that overlaps itself repeats its first `distance` bytes, which are all written.
        const int length = extra + SHORTEST_MATCH;
        const u8* earlier = out + done - distance;
        __syncwarp();
        const int step = WARP % distance;
#pragma unroll 1
        for (int i = threadIdx.x, from = i % distance; i < length; i += WARP) {
            out[done + i] = earlier[from];
            from += from + step < distance ? step : step - distance;
        }
        done += length;
    }
    return FAILED;
}

extern "C" __global__ __launch_bounds__(WARP) void lz4_decode(Stream* streams) {
    const Stream own = streams[blockIdx.x];
    const int size = decode(own.source, own.source_size, own.target, own.target_size);
    __syncwarp();
    if (threadIdx.x == 0) streams[blockIdx.x].target_size = size;
}

// Encoding

// A hash table finds the last place that began with the same five bytes. An entry holds that place
// above a few more bits of the hash, which rule out most false leads without a look at the input.
constexpr int SLOT_BITS = 11, TAG_BITS = 9;
// Those slots are overwritten within a few kilobytes. So one hash in 64 has slots of its own, which
// last long enough to find a row or a plane that repeats from as far back as a match can reach.
constexpr int RARITY = 64, RARE_SLOTS = 1024, SLOTS = (1 << SLOT_BITS) + RARE_SLOTS;
constexpr int LOOK = 16;  // the bytes that each lane compares by itself
constexpr int TAIL = 24;  // No match starts in these last bytes, so no read leaves the stream.

template <int WORDS>
struct Bytes {
    u32 words[WORDS];

    Bytes() = default;

    // From any address, by aligned loads. They reach up to 3 bytes before it and 4 beyond its end.
    __device__ Bytes(const u8* __restrict__ address) {
        const int skew = (i64)address & 3;
        const u32* aligned = (const u32*)(address - skew);
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
        }
    }

    // How many of the first bytes are equal.
    __device__ int common(const Bytes& other) const {
        int length = 4 * WORDS;
#pragma unroll
        for (int i = WORDS - 1; i >= 0; i--) {
            if (const u32 differ = words[i] ^ other.words[i]) length = 4 * i + (__ffs(differ) - 1) / 8;
        }
        return length;
    }
};

// Where a match that is known to reach `end` really ends. The whole warp compares.
__device__ int match_end(const u8* __restrict__ in, int size, int end, int distance) {
    for (;; end += 4 * WARP) {
        const int at = end + 4 * threadIdx.x;
        const bool is_inside = at + 4 + LAST_LITERALS <= size;
        const int same = is_inside ? Bytes<1>(in + at).common(Bytes<1>(in + at - distance)) : 0;
        if (const u32 ended = __ballot_sync(ALL_LANES, same < 4)) {
            return __shfl_sync(ALL_LANES, at + same, __ffs(ended) - 1);
        }
    }
}

// The number of bytes that continue a length.
__device__ int continuation(int length) { return length < 15 ? 0 : (length - 15) / 255 + 1; }

__device__ void write_continuation(u8* out, int length) {
    for (int i = threadIdx.x; i < continuation(length); i += WARP) {
        out[i] = min(length - 15 - 255 * i, 255);
    }
}

// Append a sequence, unless it does not fit. The last one has a `distance` of 0.
__device__ bool write_sequence(
    u8* out, int& at, int room, const u8* literals, int count, int distance, int extra
) {
    const int lane = threadIdx.x, token = min(count, 15) << 4 | min(extra, 15);
    if (distance && count < 15 && extra < 15 + 255) {  // The usual case takes a byte from each lane.
        const int size = 3 + count + (extra >= 15), ending = distance | (extra - 15 & 255) << 16;
        if (at + size > room) return false;
        int byte = lane ? ending >> 8 * (lane - count - 1 & 3) : token;
        if (lane && lane <= count) byte = literals[lane - 1];
        if (lane < size) out[at + lane] = byte;
        at += size;
        return true;
    }
    const int first_literal = at + 1 + continuation(count), match = first_literal + count;
    const int end = distance ? match + 2 + continuation(extra) : match;
    if (end > room) return false;
    if (lane == 0) out[at] = token;
    write_continuation(out + at + 1, count);
    copy(out + first_literal, literals, count);
    if (distance && lane < 2) out[match + lane] = distance >> 8 * lane;
    write_continuation(out + match + 2, extra);
    at = end;
    return true;
}

// The lanes look for a match at 32 places in a row, and the warp then takes them from left to right.
// The result depends on the input alone, so a task that runs twice writes the same bytes.
__device__ int encode(const u8* __restrict__ in, int size, u8* out, int room) {
    __shared__ u32 table[SLOTS];
    const int lane = threadIdx.x;
    for (int i = lane; i < SLOTS; i += WARP) table[i] = 0;
    int written = 0, done = 0;
    for (int first = 0; first <= size - TAIL; first = max(first + WARP, done)) {
        const int at = min(first + lane, size - TAIL);
        const Bytes<LOOK / 4> own(in + at);
        const u32 hash = own.words[0] * 2654435761u + (own.words[1] & 255) * 2246822519u;
        const u32 tag = hash << SLOT_BITS >> (32 - TAG_BITS), usual = hash >> (32 - SLOT_BITS);
        const bool is_rare = hash / RARITY % RARITY == 1;
        const u32 slot = is_rare ? (1 << SLOT_BITS) + usual % RARE_SLOTS : usual;
        __syncwarp();
        const u32 entry = table[slot];
        __syncwarp();
        atomicMax(&table[slot], (u32)at << TAG_BITS | tag);

        int distance = at - (int)(entry >> TAG_BITS), length = 0;
        if (entry % (1 << TAG_BITS) == tag && distance > 0 && distance <= FARTHEST_MATCH) {
            length = own.common(Bytes<LOOK / 4>(in + at - distance));
        }
        // The table does not hold these 32 places yet, so it would miss the start of a run.
        const int run = at ? own.common(Bytes<LOOK / 4>(in + at - 1)) : 0;
        if (run > length) distance = 1, length = run;

        // A match gives way to a longer one that starts a byte later.
        const int next = __shfl_down_sync(ALL_LANES, length, 1);
        const bool is_worthwhile = at == first + lane && length >= SHORTEST_MATCH && next <= length;
        for (u32 found = __ballot_sync(ALL_LANES, is_worthwhile); found;) {
            const int leader = __ffs(found) - 1, start = first + leader;
            const int back = __shfl_sync(ALL_LANES, distance, leader);
            int end = start + __shfl_sync(ALL_LANES, length, leader);
            if (end == start + LOOK) end = match_end(in, size, end, back);
            const int extra = end - start - SHORTEST_MATCH;
            if (!write_sequence(out, written, room, in + done, start - done, back, extra)) return FAILED;
            done = end;
            found = done - first < WARP ? found & ALL_LANES << (done - first) : 0;
        }
    }
    return write_sequence(out, written, room, in + done, size - done, 0, 0) ? written : FAILED;
}

// A stream must be shorter than 2 ** (32 - TAG_BITS) bytes.
extern "C" __global__ __launch_bounds__(WARP) void lz4_encode(Stream* streams) {
    const Stream own = streams[blockIdx.x];
    const int size = encode(own.source, own.source_size, own.target, own.target_size);
    __syncwarp();
    if (threadIdx.x == 0) streams[blockIdx.x].target_size = size;
}

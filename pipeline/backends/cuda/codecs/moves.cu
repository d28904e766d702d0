// Kernels that only rearrange bytes. A row is one chunk's pixels, padded to the chunk's full shape.
//
// The small tables are in pinned host memory, so one thread of each block reads them for the rest.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int THREADS = 256;
constexpr int ITEMS = 16 * THREADS;  // for each block
constexpr int MOST_AXES = 32;

struct alignas(16) u128 {
    u64 low, high;
    __device__ bool operator!=(const u128& other) const {
        return low != other.low || high != other.high;
    }
};

// Between a box of pixels and the rows of the chunks that it touches

// The axes are in the order in which a chunk stores them. The last is counted in words.
struct Axis {
    i64 chunk;       // a chunk's length
    i64 count;       // of chunks
    i64 rows_apart;  // from one chunk to the next
    i64 lead;        // from the start of the first chunk to the start of the box
    i64 length;      // of the box
    i64 stride;      // of the pixels, in bytes
};

struct Layout {
    u64 fill[2];
    i64 word_bytes, row_words, axes;
    Axis axis[MOST_AXES];
};

// `marks` has a byte for each row. Gathering sets it if the row holds more than the fill value.
// Scattering takes the fill value in place of a row whose mark is not set.
template <bool GATHERS, typename Word>
__device__ void move_rows(u8* pixels, Word* rows, u8* marks, const Layout& layout) {
    const u32 parts = (layout.row_words + ITEMS - 1) / ITEMS;
    const u32 row = blockIdx.x / parts, first = blockIdx.x % parts * ITEMS;
    __shared__ i64 corner[MOST_AXES];  // of the chunk, counted from that of the box
    if (threadIdx.x < layout.axes) {
        const Axis& axis = layout.axis[threadIdx.x];
        corner[threadIdx.x] = row / (u32)axis.rows_apart % (u32)axis.count * axis.chunk - axis.lead;
    }
    const bool is_present = __syncthreads_or(!GATHERS && threadIdx.x == 0 && marks[row]);
    Word fill;
    memcpy(&fill, layout.fill, sizeof(Word));
    rows += row * layout.row_words;
    bool has_data = false;
    for (u32 i = first + threadIdx.x; i < first + ITEMS && i < layout.row_words; i += THREADS) {
        i64 offset = 0;
        bool is_inside = true;
        u32 rest = i;
        for (int a = layout.axes - 1; a >= 0; a--) {
            const Axis& axis = layout.axis[a];
            const i64 place = corner[a] + rest % (u32)axis.chunk;
            rest /= (u32)axis.chunk;
            is_inside &= place >= 0 && place < axis.length;
            offset += place * axis.stride;
        }
        if (GATHERS) {
            const Word word = is_inside ? *(Word*)(pixels + offset) : fill;
            rows[i] = word;
            has_data |= word != fill;
        } else if (is_inside) {
            *(Word*)(pixels + offset) = is_present ? rows[i] : fill;
        }
    }
    if (GATHERS && __syncthreads_or(has_data) && threadIdx.x == 0) marks[row] = 1;
}

template <bool GATHERS>
__device__ void move_words(u8* pixels, u8* rows, u8* marks, const Layout& layout) {
    switch (layout.word_bytes) {
        case 1: return move_rows<GATHERS>(pixels, rows, marks, layout);
        case 2: return move_rows<GATHERS>(pixels, (u16*)rows, marks, layout);
        case 4: return move_rows<GATHERS>(pixels, (u32*)rows, marks, layout);
        case 8: return move_rows<GATHERS>(pixels, (u64*)rows, marks, layout);
        default: return move_rows<GATHERS>(pixels, (u128*)rows, marks, layout);
    }
}

extern "C" __global__ void gather_rows(u8* pixels, u8* rows, u8* marks, const Layout layout) {
    move_words<true>(pixels, rows, marks, layout);
}

extern "C" __global__ void scatter_rows(u8* pixels, u8* rows, u8* marks, const Layout layout) {
    move_words<false>(pixels, rows, marks, layout);
}

// Blosc's shuffles. Within each block of a row, they put the first bytes of all items first, then
// the second bytes, and so on. The bit shuffle does the same with bits.

struct Shuffle {
    i64 item_bytes, row_items, block_items, of_bits;
};

// Transpose 8 by 8 bits.
__device__ u64 transposed(u64 bits) {
    u64 swapped = (bits ^ bits >> 7) & 0x00aa00aa00aa00aa;
    bits ^= swapped ^ swapped << 7;
    swapped = (bits ^ bits >> 14) & 0x0000cccc0000cccc;
    bits ^= swapped ^ swapped << 14;
    swapped = (bits ^ bits >> 28) & 0x00000000f0f0f0f0;
    return bits ^ swapped ^ swapped << 28;
}

// Move one item to or from the planes of bytes.
template <bool SHUFFLES, typename Item>
__device__ void move_bytes(Item& item, u8* planes, u32 plane_size) {
    u64 value = SHUFFLES ? item : 0;
#pragma unroll
    for (u32 byte = 0; byte < sizeof(Item); byte++) {
        if (SHUFFLES) planes[byte * plane_size] = value >> 8 * byte;
        else value |= (u64)planes[byte * plane_size] << 8 * byte;
    }
    if (!SHUFFLES) item = value;
}

// Move eight items to or from the planes of bits.
template <bool SHUFFLES, typename Item>
__device__ void move_bits(Item* items, u8* planes, u32 plane_size) {
    Item own[8];
    for (int i = 0; i < 8; i++) own[i] = SHUFFLES ? items[i] : 0;
#pragma unroll
    for (u32 byte = 0; byte < sizeof(Item); byte++, planes += 8 * plane_size) {
        u64 bits = 0;
        for (int i = 0; i < 8; i++) {
            bits |= (u64)(SHUFFLES ? (u8)(own[i] >> 8 * byte) : planes[i * plane_size]) << 8 * i;
        }
        bits = transposed(bits);
        for (int i = 0; i < 8; i++) {
            if (SHUFFLES) planes[i * plane_size] = bits >> 8 * i;
            else own[i] |= (Item)(u8)(bits >> 8 * i) << 8 * byte;
        }
    }
    for (int i = 0; i < 8 && !SHUFFLES; i++) items[i] = own[i];
}

// Only the rows whose mark is set are moved.
template <bool SHUFFLES, typename Item>
__device__ void move_planes(Item* plain, u8* shuffled, const u8* marks, const Shuffle& how) {
    const u32 parts = (how.row_items + ITEMS - 1) / ITEMS;
    const u32 row = blockIdx.x / parts, first = blockIdx.x % parts * ITEMS;
    if (!__syncthreads_or(threadIdx.x == 0 && marks[row])) return;
    for (u32 i = first + threadIdx.x; i < first + ITEMS && i < how.row_items; i += THREADS) {
        const u32 place = i % (u32)how.block_items, start = i - place;
        const u32 count = min((u32)how.block_items, (u32)how.row_items - start);
        Item* items = plain + row * how.row_items + start;
        u8* planes = shuffled + (row * how.row_items + start) * sizeof(Item);
        if (!how.of_bits) {
            move_bytes<SHUFFLES>(items[place], planes + place, count);
        } else if (count % 8) {  // Blosc leaves such a block as it is.
            move_bytes<SHUFFLES>(items[place], planes + place * sizeof(Item), 1);
        } else if (place < count / 8) {
            move_bits<SHUFFLES>(items + 8 * place, planes + place, count / 8);
        }
    }
}

template <bool SHUFFLES>
__device__ void move_items(u8* plain, u8* shuffled, const u8* marks, const Shuffle& how) {
    switch (how.item_bytes) {
        case 1: return move_planes<SHUFFLES>(plain, shuffled, marks, how);
        case 2: return move_planes<SHUFFLES>((u16*)plain, shuffled, marks, how);
        case 4: return move_planes<SHUFFLES>((u32*)plain, shuffled, marks, how);
        default: return move_planes<SHUFFLES>((u64*)plain, shuffled, marks, how);
    }
}

extern "C" __global__ void shuffle(u8* plain, u8* shuffled, const u8* marks, const Shuffle how) {
    move_items<true>(plain, shuffled, marks, how);
}

extern "C" __global__ void unshuffle(u8* plain, u8* shuffled, const u8* marks, const Shuffle how) {
    move_items<false>(plain, shuffled, marks, how);
}

// Ranges of bytes, with one block for each

struct Range {
    const u8* source;
    i64 size;
    u8* target;
};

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

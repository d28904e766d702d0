// Moves pixels between a box and the rows of the chunks that it touches. A row is one chunk's
// pixels, padded to the chunk's full shape.

constexpr int MOST_AXES = 32;

struct alignas(16) u128 {
    u64 low, high;
    __device__ bool operator!=(const u128& other) const {
        return low != other.low || high != other.high;
    }
};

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

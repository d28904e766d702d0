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

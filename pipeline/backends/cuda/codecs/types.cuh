// What the codecs' kernels share. Their small tables are in pinned host memory, so one thread of
// each block reads them for the rest.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int THREADS = 256;
constexpr int ITEMS = 16 * THREADS;  // for each block

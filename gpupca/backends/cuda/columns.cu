// Sweeps down the columns of a block of any strides. The types Stored, Math, Out and Sum are defined ahead of this text.
//
// Each column is shared by `lanes` threads, and each thread writes one partial sum. There are no atomics,
// so results repeat to the bit. Strides count elements.

typedef long long Index;
const int RUN = 8;  // loads in flight per thread, and terms added before a sum is widened to double

template <typename T> __device__ inline T widen(T x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(Bfloat16 x) { return __uint_as_float((unsigned int)x.bits << 16); }

// Neighbouring threads take neighbouring addresses: down a column if `down`, and otherwise along a row.
struct Place {
    Index column, lane;
    __device__ Place(Index columns, Index lanes, Index down) {
        const Index thread = (Index)blockIdx.x * blockDim.x + threadIdx.x;
        column = down ? thread / lanes : thread % columns;
        lane = down ? thread % lanes : thread / columns;
    }
};

extern "C" __global__ void shift_columns(
    const Stored* __restrict__ block, Index rows, Index columns, Index row_stride, Index column_stride,
    Index lanes, Index down, double* __restrict__ sums,
    const Math* __restrict__ shift, const Math* __restrict__ factor,
    Out* __restrict__ out, Index out_row_stride, Index out_column_stride)
{
    const Place at(columns, lanes, down);
    if (at.column >= columns || at.lane >= lanes) return;
    block += at.column * column_stride;
    out += at.column * out_column_stride;
    const Math centre = shift[at.column], times = factor ? factor[at.column] : (Math)1;
    double total = 0;
    for (Index first = at.lane; first < rows; first += RUN * lanes) {
        Math values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Index row = first + i * lanes;
            values[i] = row < rows ? (Math)widen(block[row * row_stride]) : (Math)0;
        }
        Sum run = 0;  // float, unless the result is double: most GPUs are slow at double
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Index row = first + i * lanes;
            if (row < rows) {
                const Out value = (Out)((values[i] - centre) * times);
                out[row * out_row_stride] = value;
                run += (Sum)widen(value);
            }
        }
        total += run;
    }
    sums[at.column * lanes + at.lane] = total;
}

extern "C" __global__ void square_columns(
    const Stored* __restrict__ block, Index rows, Index columns, Index row_stride, Index column_stride,
    Index lanes, Index down, double* __restrict__ sums)
{
    const Place at(columns, lanes, down);
    if (at.column >= columns || at.lane >= lanes) return;
    block += at.column * column_stride;
    double total = 0;
    for (Index first = at.lane; first < rows; first += RUN * lanes) {
        Sum run = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Index row = first + i * lanes;
            const Sum value = row < rows ? (Sum)widen(block[row * row_stride]) : (Sum)0;
            run += value * value;
        }
        total += run;
    }
    sums[at.column * lanes + at.lane] = total;
}

// Mixes the bits of a counter, so that neighbouring counts give unrelated numbers.
__device__ inline unsigned int scramble(unsigned int x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

// Rounds floats in place: a random number is added to the bits that are then dropped.
// `sums` holds three arrays: of x * x, of x * e and of e * e, for values x and their errors e.
extern "C" __global__ void round_columns(
    float* __restrict__ block, Index rows, Index columns, Index row_stride, Index column_stride,
    Index lanes, Index down, double* __restrict__ sums, Index dropped, Index seed)
{
    const Place at(columns, lanes, down);
    if (at.column >= columns || at.lane >= lanes) return;
    block += at.column * column_stride;
    const unsigned int low = (1u << dropped) - 1, key = scramble((unsigned int)at.column + 1);
    double squares = 0, change = 0, residue = 0;
    for (Index first = at.lane; first < rows; first += RUN * lanes) {
        float values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Index row = first + i * lanes;
            values[i] = row < rows ? block[row * row_stride] : 0.0f;
        }
        float run_squares = 0, run_change = 0, run_residue = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const Index row = first + i * lanes;
            if (row < rows) {
                const unsigned int random = scramble(scramble((unsigned int)(seed + row)) ^ key) & low;
                const float rounded = __uint_as_float((__float_as_uint(values[i]) + random) & ~low);
                const float error = rounded - values[i];
                block[row * row_stride] = rounded;
                run_squares += values[i] * values[i];
                run_change += values[i] * error;
                run_residue += error * error;
            }
        }
        squares += run_squares;
        change += run_change;
        residue += run_residue;
    }
    sums += at.column * lanes + at.lane;
    sums[0] = squares;
    sums[columns * lanes] = change;
    sums[2 * columns * lanes] = residue;
}

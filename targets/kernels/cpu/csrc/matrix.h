// How weights are stored: in panels of 32 outputs, each in the order in which a product reads it.
//
// A panel of floats is [strip, input, output of the strip], where a strip is two vectors wide.
// A quantized panel is a row of the tiles that tiles.h describes.
#pragma once

#include "tiles.h"

constexpr Int STRIP = 2 * LANES;

constexpr Int float_bytes(Int storage) { return storage == FLOAT32 ? 4 : 2; }

struct Matrix {
    char* data;         // starts on a cache line; the last panel is padded with zeros
    const float* bias;  // padded to whole panels; may be null
    Int outputs;
    Int inputs;
    Int storage;

    bool quantized() const { return storage >= INT8; }
    Int panels() const { return divide_up(outputs, PANEL); }

    char* float_panel(Int index) const {
        return data + index * inputs * PANEL * float_bytes(storage);
    }

    // Where an output's first weight lies. Each further one is STRIP weights on. In bfloat16 a
    // strip's two vectors are interleaved, so that a shift or a mask widens each.
    char* first_float(Int output) const {
        Int place = output % STRIP;
        if (storage == BFLOAT16) place = place % LANES * 2 + place / LANES;
        return data + (output / STRIP * inputs * STRIP + place) * float_bytes(storage);
    }

    template <class F>
    Tile<F> tile(F, Int panel, Int index) const {
        return {data + (panel * (inputs / F::WIDTH) + index) * Tile<F>::BYTES};
    }
};

template <class Weight>
static void pack_floats(const Matrix& matrix, Int output, Int block, const Weight* weights) {
    Weight* to = (Weight*)matrix.first_float(output);
    const Weight* from = weights + output * matrix.inputs;
    Int end = smaller((block + 1) * BLOCK, matrix.inputs);
    for (Int input = block * BLOCK; input < end; input++) to[input * STRIP] = from[input];
}

template <class F>
static void pack_quantized(F format, Matrix matrix, Int panel, const uint8_t* rows) {
    Int tiles = matrix.inputs / F::WIDTH;
    Int outputs = smaller(PANEL, matrix.outputs - panel * PANEL);
    for (Int index = 0; index < tiles; index++)
        for (Int output = 0; output < outputs; output++) {
            Superblock<F> superblock;
            superblock.read(rows + ((panel * PANEL + output) * tiles + index) * F::BYTES);
            matrix.tile(format, panel, index).put(output, superblock);
        }
}

// From row-major weights of the matrix's storage. Quantized ones are GGUF's bytes.
static void pack_panel(Matrix matrix, Int panel, const void* weights) {
    if (matrix.quantized())
        return with_format(matrix.storage, [&](auto format) {
            pack_quantized(format, matrix, panel, (const uint8_t*)weights);
        });
    Int end = smaller((panel + 1) * PANEL, matrix.outputs);
    for (Int block = 0; block < divide_up(matrix.inputs, BLOCK); block++)
        for (Int output = panel * PANEL; output < end; output++) {
            if (matrix.storage == FLOAT32)
                pack_floats(matrix, output, block, (const uint32_t*)weights);
            else pack_floats(matrix, output, block, (const uint16_t*)weights);
        }
}

static void unpack_row(Matrix matrix, Int output, float* row) {
    if (matrix.quantized())
        return with_format(matrix.storage, [&](auto format) {
            for (Int index = 0; index < matrix.inputs / format.WIDTH; index++) {
                auto tile = matrix.tile(format, output / PANEL, index);
                tile.get(output % PANEL).dequantize(row + index * format.WIDTH);
            }
        });
    const char* from = matrix.first_float(output);
    Int stride = STRIP * float_bytes(matrix.storage);
    for (Int input = 0; input < matrix.inputs; input++)
        row[input] = read_float(from + input * stride, matrix.storage);
}

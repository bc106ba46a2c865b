// How weights are stored: in panels of 32 outputs, each in the order in which a product reads it.
//
// A panel of floats is [strip, input, output of the strip], where a strip is two vectors wide.
// A quantized panel is a tile for each block of 32 inputs: the outputs' scales in float16, and then
// [slice, step, output of the slice, 4 inputs] as bytes, where a slice fills half the registers.
// In int4, a byte's high half holds the input 16 further on.
#pragma once

#include "blocks.h"

enum Storage : Int { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 };

constexpr Int PANEL = BLOCK;  // one product's panel is a block of the next one's input
constexpr Int STRIP = 2 * LANES;
constexpr int STEPS = BLOCK / 4;
constexpr int SLICE_VECTORS = REGISTERS / 2 / STEPS;
constexpr Int SLICE = SLICE_VECTORS * LANES;

constexpr Int float_bytes(Int storage) { return storage == FLOAT32 ? 4 : 2; }
constexpr int stored_steps(Int storage) { return storage == INT4 ? STEPS / 2 : STEPS; }
constexpr Int tile_bytes(Int storage) { return PANEL * (2 + 4 * stored_steps(storage)); }

// Where in a tile the four bytes of an output lie, for one step.
constexpr Int quad_offset(Int storage, Int output, Int step) {
    Int row = output / SLICE * stored_steps(storage) + step;
    return PANEL * 2 + (row * SLICE + output % SLICE) * 4;
}

struct Matrix {
    char* data;         // starts on a cache line; the last panel is padded with zeros
    const float* bias;  // padded to whole panels; may be null
    Int outputs;
    Int inputs;
    Int storage;

    bool quantized() const { return storage >= INT8; }
    Int panels() const { return divide_up(outputs, PANEL); }

    char* panel(Int index) const {
        if (quantized()) return data + index * (inputs / BLOCK) * tile_bytes(storage);
        return data + index * inputs * PANEL * float_bytes(storage);
    }

    // Where an output's first weight lies. Each further one is STRIP weights on. In bfloat16 a
    // strip's two vectors are interleaved, so that a shift or a mask widens each.
    char* first_float(Int output) const {
        Int place = output % STRIP;
        if (storage == BFLOAT16) place = place % LANES * 2 + place / LANES;
        return data + (output / STRIP * inputs * STRIP + place) * float_bytes(storage);
    }

    char* tile(Int output, Int block) const {
        return panel(output / PANEL) + block * tile_bytes(storage);
    }

    char* quad(Int output, Int block, Int step) const {
        return tile(output, block) + quad_offset(storage, output % PANEL, step);
    }

    char* scale(Int output, Int block) const { return tile(output, block) + output % PANEL * 2; }
};

template <class Weight>
static void pack_floats(const Matrix& matrix, Int output, Int block, const Weight* weights) {
    Weight* to = (Weight*)matrix.first_float(output);
    const Weight* from = weights + output * matrix.inputs;
    Int end = smaller((block + 1) * BLOCK, matrix.inputs);
    for (Int input = block * BLOCK; input < end; input++) to[input * STRIP] = from[input];
}

static void pack_quantized(const Matrix& matrix, Int output, Int block, const int8_t* values,
                           const uint16_t* scales) {
    constexpr uint32_t EACH_BYTE = 0x01010101;
    const int8_t* from = values + output * matrix.inputs + block * BLOCK;
    for (Int step = 0; step < stored_steps(matrix.storage); step++) {
        uint32_t quad = load<uint32_t>(from + 4 * step);
        // Flipping the sign bit adds the bias.
        if (matrix.storage == INT8) {
            quad ^= INT8_BIAS * EACH_BYTE;
        } else {
            uint32_t high = load<uint32_t>(from + BLOCK / 2 + 4 * step);
            quad = (quad & 0x0f * EACH_BYTE) | (high & 0x0f * EACH_BYTE) << 4;
            quad ^= 0x88 * EACH_BYTE;
        }
        memcpy(matrix.quad(output, block, step), &quad, 4);
    }
    memcpy(matrix.scale(output, block), scales + output * (matrix.inputs / BLOCK) + block, 2);
}

// From row-major weights of the matrix's storage. Quantized ones are a byte each, with `scales`.
static void pack_panel(Matrix matrix, Int panel, const void* weights, const uint16_t* scales) {
    Int end = smaller((panel + 1) * PANEL, matrix.outputs);
    for (Int block = 0; block < divide_up(matrix.inputs, BLOCK); block++)
        for (Int output = panel * PANEL; output < end; output++) {
            if (matrix.quantized())
                pack_quantized(matrix, output, block, (const int8_t*)weights, scales);
            else if (matrix.storage == FLOAT32)
                pack_floats(matrix, output, block, (const uint32_t*)weights);
            else pack_floats(matrix, output, block, (const uint16_t*)weights);
        }
}

static float read_float(const char* from, Int storage) {
    if (storage == FLOAT32) return load<float>(from);
    uint16_t halves[LANES] = {load<uint16_t>(from)};
    if (storage == FLOAT16) return load_float16(halves)[0];
    uint32_t bits = uint32_t(halves[0]) << 16;
    return load<float>(&bits);
}

static void unpack_row(Matrix matrix, Int output, float* row) {
    if (!matrix.quantized()) {
        const char* from = matrix.first_float(output);
        Int stride = STRIP * float_bytes(matrix.storage);
        for (Int input = 0; input < matrix.inputs; input++)
            row[input] = read_float(from + input * stride, matrix.storage);
        return;
    }
    for (Int block = 0; block < matrix.inputs / BLOCK; block++) {
        float scale = read_float(matrix.scale(output, block), FLOAT16);
        for (Int i = 0; i < BLOCK; i++) {
            int value;
            if (matrix.storage == INT8) {
                value = int8_t(matrix.quad(output, block, i / 4)[i % 4] ^ INT8_BIAS);
            } else {
                uint8_t both = matrix.quad(output, block, i % (BLOCK / 2) / 4)[i % 4];
                value = (i < BLOCK / 2 ? both & 15 : both >> 4) - 8;
            }
            row[block * BLOCK + i] = value * scale;
        }
    }
}

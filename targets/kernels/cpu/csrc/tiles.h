// How quantized weights are stored: in tiles of one superblock for each of a panel's 32 outputs,
// which take as many bytes as in GGUF.
//
// A tile is [factor, output] in float16, the multiples as [word, output], and then the codes as
// [block, slice, word, output of the slice], where a slice's codes fill half the registers. The
// four bytes of a word hold neighbouring numbers, and a step of a product takes one word of codes.
#pragma once

#include "formats.h"

constexpr Int PANEL = BLOCK;  // one product's panel is a block of the next one's input
constexpr int STEPS = BLOCK / 4;
constexpr int SLICE_VECTORS = REGISTERS / 2 / STEPS;
constexpr Int SLICE = SLICE_VECTORS * LANES;
constexpr uint32_t EACH_BYTE = 0x01010101;

// COUNT words with BITS bits in each byte, in fewer words. The first words stay where they are, and
// the others are spread over the spare bits above those. `Word` is a number or a vector.
template <int BITS, int COUNT>
struct Squeezed {
    static constexpr int WORDS = COUNT * BITS / 8;
    static constexpr uint32_t LOW = (1 << BITS) - 1;

    // Calls `body(word, holder, shift, mask)` for each run of bits that lies in another word.
    template <class Body>
    INLINE void for_pieces(Body body) {
        UNROLL for (int word = WORDS; word < COUNT; word++)
            UNROLL for (int holder = 0; holder < WORDS; holder++) {
                int shift = (word - WORDS + 1) * BITS - holder * (8 - BITS);
                uint32_t mask = shift > 0 ? (255 - LOW) >> shift & LOW : 0;
                if (mask) body(word, holder, shift, mask * EACH_BYTE);
            }
    }

    // Leaves the result in the first WORDS words.
    INLINE void squeeze(uint32_t* words) {
        for_pieces([&](int word, int holder, int shift, uint32_t mask) {
            words[holder] |= (words[word] & mask) << shift;
        });
    }

    template <class Word>
    INLINE void expand(Word* words) {
        UNROLL for (int word = WORDS; word < COUNT; word++) words[word] = Word{};
        for_pieces([&](int word, int holder, int shift, uint32_t mask) {
            words[word] |= words[holder] >> shift & mask;
        });
        UNROLL for (int word = 0; word < WORDS; word++) words[word] &= LOW * EACH_BYTE;
    }
};

template <class F>
struct Tile {
    using Multiples = Squeezed<F::MULTIPLE_BITS, 4>;
    using Codes = Squeezed<F::BITS, STEPS>;
    static constexpr Int BYTES = PANEL * F::BYTES;
    static constexpr Int BLOCK_BYTES = PANEL * Codes::WORDS * 4;
    // Without a bias, the codes of int8 are stored as signed bytes.
    static constexpr uint32_t FLIP = F::BITS == 8 ? (128 ^ INT8_BIAS) * EACH_BYTE : 0;

    char* start;

    char* factor(int which, Int output) const { return start + (which * PANEL + output) * 2; }

    char* multiples(int word, Int output) const {
        return factor(F::FACTORS, 0) + (word * PANEL + output) * 4;
    }

    char* codes(Int block, int word, Int output) const {
        Int place = (output / SLICE * Codes::WORDS + word) * SLICE + output % SLICE;
        return start + PANEL * F::SCALE_BYTES + block * BLOCK_BYTES + place * 4;
    }

    void put(Int output, const Superblock<F>& from) const {
        uint32_t words[STEPS];
        for (int i = 0; i < F::FACTORS; i++) memcpy(factor(i, output), from.factors + i, 2);
        if constexpr (F::IS_K) {
            memcpy(words, from.multiples, sizeof from.multiples);
            Multiples::squeeze(words);
            for (int i = 0; i < Multiples::WORDS; i++) memcpy(multiples(i, output), words + i, 4);
        }
        ROLLED for (Int block = 0; block < F::BLOCKS; block++) {
            for (int i = 0; i < STEPS; i++)
                words[i] = load<uint32_t>(from.codes[block] + 4 * i) ^ FLIP;
            Codes::squeeze(words);
            for (int i = 0; i < Codes::WORDS; i++) memcpy(codes(block, i, output), words + i, 4);
        }
    }

    Superblock<F> get(Int output) const {
        Superblock<F> to;
        uint32_t words[STEPS];
        for (int i = 0; i < F::FACTORS; i++) memcpy(to.factors + i, factor(i, output), 2);
        if constexpr (F::IS_K) {
            for (int i = 0; i < Multiples::WORDS; i++) memcpy(words + i, multiples(i, output), 4);
            Multiples::expand(words);
            memcpy(to.multiples, words, sizeof to.multiples);
        }
        ROLLED for (Int block = 0; block < F::BLOCKS; block++) {
            for (int i = 0; i < Codes::WORDS; i++)
                words[i] = load<uint32_t>(codes(block, i, output)) ^ FLIP;
            Codes::expand(words);
            memcpy(to.codes[block], words, BLOCK);
        }
        return to;
    }
};

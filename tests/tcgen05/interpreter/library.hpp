// What the interpreter's library offers to Python, and to the stand-in for the CUDA runtime.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// These hold for every later launch. `facts` has the words of a Facts, or is null for the true
// ones.
void tcgen05_configure(bool lenient, const uint32_t* facts, const uint32_t* dropped_lines,
                       size_t dropped_count);
// Copies the true facts, and returns how many words they have.
size_t tcgen05_facts(uint32_t* to);

// Returns the first fault, or an empty string. The mode and seed come from the environment. Lines
// are dropped only from PTX that has tcgen05, and only there is it noted which have run.
const char* tcgen05_run(const char* ptx, const char* entry, uint32_t blocks, uint32_t threads,
                        uint32_t shared_bytes, void* const* arguments);

// The last such PTX, and whether a line of it has run since tcgen05_configure.
const char* tcgen05_last_ptx();
bool tcgen05_has_run(uint32_t line);

}  // extern "C"
#pragma GCC visibility pop

file(GLOB plain_sources CONFIGURE_DEPENDS *.cpp ops/*.cpp schedule/*.cpp threads/*.cpp)
set(builds builds/portable.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512bf16_flags ${avx512_flags} -mavx512bf16)
  foreach(isa avx2 avx512 avx512bf16)
    list(APPEND builds builds/${isa}.cpp)
    set_property(SOURCE builds/${isa}.cpp PROPERTY COMPILE_OPTIONS ${${isa}_flags})
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  list(APPEND builds builds/neon.cpp)
endif()

# Optimised in every build type: a shared function that was not inlined could reach the linker in
# a copy that only some CPUs can run.
set_property(SOURCE ${builds} APPEND PROPERTY COMPILE_OPTIONS -O3 -fno-math-errno)

add_library(rapt_cpu OBJECT ${plain_sources} ${builds})
target_link_libraries(rapt_cpu PUBLIC rapt_options)

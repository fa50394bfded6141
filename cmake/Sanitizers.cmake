# Instruments everything that is added after this file. The instrumented kernels take most of the
# build's time, so those that this CPU cannot run are left out.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "RAPT_SANITIZE needs Clang, but the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()
if(RAPT_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(RAPT_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "RAPT_SANITIZE is \"${RAPT_SANITIZE}\"; it needs address or thread")
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -fno-omit-frame-pointer")
add_compile_options(${sanitizers})
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})

function(rapt_instrument_library)
  set(cpu ${PROJECT_SOURCE_DIR}/src/cpu)
  file(GLOB builds ${cpu}/builds/*.cpp)
  set_property(SOURCE ${builds} TARGET_DIRECTORY rapt_cpu APPEND PROPERTY COMPILE_OPTIONS
               -O1 -Wno-pass-failed)

  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  set(instruction_sets avx2 avx512 avx512bf16)
  set(needed_features avx2 avx512vl avx512_bf16)
  foreach(isa feature IN ZIP_LISTS instruction_sets needed_features)
    if(NOT features MATCHES " ${feature}( |$)")
      set_property(SOURCE ${cpu}/builds/${isa}.cpp TARGET_DIRECTORY rapt_cpu
                   PROPERTY HEADER_FILE_ONLY ON)
    endif()
  endforeach()
  target_sources(rapt_cpu PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp/unbuilt_routines.cpp)

  if(RAPT_SANITIZE STREQUAL "address")
    # The fuzzer learns from the operands of the checks' comparisons, and only from the kernels' paths.
    target_compile_options(rapt_api PRIVATE -fsanitize=fuzzer-no-link)
    target_compile_options(rapt_cpu PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  endif()
endfunction()

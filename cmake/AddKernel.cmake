# How a GPU kernel joins the build and the kernel table.

# The later chips that run the code of a family's target.
set(RAPT_FAMILY_100f 103)
set(RAPT_FAMILY_120f 121)

# Compiles CUDA sources into rapt_cuda. `code` holds the options that choose their machine code.
# Tuned sources get approximate division and logarithms, which hurt no 16-bit result, and may not
# spill registers.
function(rapt_add_cuda_sources code tuned)
  set(options -std=c++20 ${code} $<$<BOOL:${RAPT_BUILD_CHIP_TESTS}>:-Xptxas=-v>
              $<$<BOOL:${RAPT_LINE_INFO}>:-lineinfo>)
  if(NOT "-no-compress" IN_LIST code)
    list(APPEND options -Xfatbin=-compress-all)
  endif()
  if(tuned)
    list(APPEND options --use_fast_math -Xptxas=--warn-on-spills
                $<$<BOOL:${RAPT_FAIL_ON_SPILL}>:-Xptxas=--warning-as-error>)
  endif()
  target_sources(rapt_cuda PRIVATE ${ARGN})
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Called by the kernel.cmake of each kernel's folder. One of its sources defines
# `rapt::cuda::<name>_kernel`, a core::Implementation.
#
#   PRIORITY  From 10 to 99. Dispatch tries lower numbers first.
#   SOURCES   Its .cu and .cpp files.
#   CHIPS     The only targets that it is built for and runs on, such as 90a or 120f. By default, all.
#   KIND      `prefill` or `short_sequences`, if it is one of those. Repacking asks.
#   TUNED     Fast math, and no spills.
#   KEEP_PTX  The chip whose PTX the tests on made-up chips read.
#   ABSENT    A reason to leave it out of this build.
function(rapt_add_kernel name)
  cmake_parse_arguments(PARSE_ARGV 1 kernel TUNED "PRIORITY;KIND;KEEP_PTX;ABSENT" "SOURCES;CHIPS")
  if(kernel_UNPARSED_ARGUMENTS OR NOT kernel_SOURCES OR NOT kernel_PRIORITY MATCHES "^[1-9][0-9]$")
    message(FATAL_ERROR "rapt_add_kernel(${name}) needs SOURCES and a PRIORITY from 10 to 99; "
                        "cmake/AddKernel.cmake lists its other arguments")
  endif()
  string(REGEX MATCHALL "[0-9]+" built_chips "${RAPT_RESOLVED_CUDA_ARCHITECTURES}")
  set(code "")
  set(chips "")
  if(built_chips AND NOT kernel_CHIPS)
    rapt_portable_code(code ptx_architecture)
  endif()
  foreach(target IN LISTS kernel_CHIPS)
    string(REGEX MATCH "[0-9]+" served ${target})
    list(APPEND served ${RAPT_FAMILY_${target}})
    list(JOIN served "|" any_served)
    if(";${built_chips};" MATCHES ";(${any_served});")
      list(APPEND chips ${served})
      list(APPEND code -gencode=arch=compute_${target},code=sm_${target})
      if(RAPT_BUILD_CHIP_TESTS AND target STREQUAL kernel_KEEP_PTX)
        list(APPEND code -gencode=arch=compute_${target},code=compute_${target} -no-compress)
      endif()
    endif()
  endforeach()
  if(NOT kernel_KIND)
    set(kernel_KIND other)
  endif()
  if(NOT code)
    set(kernel_ABSENT "this build has no code of it for any GPU")
  endif()

  if(kernel_ABSENT)
    set(row "absent(\"${name}\", \"${kernel_ABSENT}\")")
  else()
    list(JOIN chips ", " chips)
    set(row "built<${chips}>(\"${name}\", ${name}_kernel, core::KernelKind::${kernel_KIND})")
    list(TRANSFORM kernel_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
    rapt_add_cuda_sources("${code}" ${kernel_TUNED} ${kernel_SOURCES})
    set_property(GLOBAL APPEND PROPERTY RAPT_BUILT_KERNELS ${name})
  endif()
  set_property(GLOBAL APPEND PROPERTY RAPT_KERNEL_ROWS "/* ${kernel_PRIORITY} */ ${row}")
endfunction()

# After the last rapt_add_kernel.
function(rapt_write_kernel_table)
  get_property(names GLOBAL PROPERTY RAPT_BUILT_KERNELS)
  get_property(unsorted GLOBAL PROPERTY RAPT_KERNEL_ROWS)
  list(SORT unsorted)
  set(declarations "")
  set(rows "")
  foreach(name IN LISTS names)
    string(APPEND declarations "extern const core::Implementation ${name}_kernel;\n")
  endforeach()
  foreach(row IN LISTS unsorted)
    string(APPEND rows "      ${row},\n")
  endforeach()
  configure_file(kernels.cpp.in kernels.cpp @ONLY)
  target_sources(rapt_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp)
endfunction()

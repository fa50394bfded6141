include(${PROJECT_SOURCE_DIR}/cmake/ProvideGoogleTest.cmake)

# The tests link the library's objects, so that they can reach its internals as well as its ABI.
function(rapt_add_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${RAPT_OBJECTS} rapt_options GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# ThreadSanitizer has an operator new that cannot be replaced.
if(NOT RAPT_SANITIZE STREQUAL "thread")
  rapt_add_tests(rapt_memory_tests out_of_memory_test.cpp)
  target_link_options(rapt_memory_tests PRIVATE LINKER:--wrap=malloc LINKER:--wrap=aligned_alloc)
endif()

# A sanitized build takes the tests that run the CPU's code, or else its threads.
if(RAPT_SANITIZE)
  set(sources cpu_threads_test.cpp process_test.cpp)
  if(RAPT_SANITIZE STREQUAL "address")
    list(APPEND sources c_abi_test.cpp cpu_routines_test.cpp limits_test.cpp)
  endif()
  rapt_add_tests(rapt_tests ${sources})
  get_directory_property(tests TESTS)
  set(environment RAPT_TEST_SEED_LIMIT=24 GTEST_FILTER=-*/Wide*:*LongUnsplit*
      ASAN_OPTIONS=allocator_may_return_null=1:detect_stack_use_after_return=1
      UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1:die_after_fork=0)
  set_tests_properties(${tests} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 600)
  add_custom_target(sanitized_tests DEPENDS ${tests})
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/out_of_memory_test")
rapt_add_tests(rapt_tests ${sources})

# Vectors wider than the CPU's take a minute to optimise fully, and never cross an ABI.
target_sources(rapt_tests PRIVATE cpu_wide_vectors.cpp)
set_property(SOURCE cpu_wide_vectors.cpp PROPERTY COMPILE_OPTIONS -Og -Wno-psabi)

add_test(NAME exported_symbols
         COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/exported_symbols.sh ${CMAKE_NM}
                 $<TARGET_FILE:rapt> ${PROJECT_SOURCE_DIR}/include/rapt)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_test(NAME cpu_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
           "-DOBJECTS=$<TARGET_OBJECTS:rapt_cpu>" -P ${CMAKE_CURRENT_SOURCE_DIR}/cpu_symbols.cmake)
endif()

add_test(NAME cuda_architectures
         COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/cuda_architectures.cmake)

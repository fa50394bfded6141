include(${PROJECT_SOURCE_DIR}/cmake/ProvideGoogleTest.cmake)

# The tests link the library's objects, so that they can reach its internals as well as its ABI.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(rapt_tests ${sources})
target_link_libraries(rapt_tests PRIVATE ${RAPT_OBJECTS} rapt_options GTest::gtest_main)
add_test(NAME rapt_tests COMMAND rapt_tests)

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

# The model of tcgen05 under a PTX interpreter, which the tests in tests/python/tcgen05 load.
file(GLOB sources CONFIGURE_DEPENDS interpreter/*.cpp)
add_library(tcgen05_interpreter SHARED ${sources})
target_include_directories(tcgen05_interpreter PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(tcgen05_interpreter PRIVATE rapt_front_end_options)
target_compile_options(tcgen05_interpreter PRIVATE -O2 -fno-strict-aliasing)
set_property(SOURCE interpreter/floats.cpp PROPERTY COMPILE_OPTIONS -frounding-math)

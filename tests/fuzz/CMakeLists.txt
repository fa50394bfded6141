# Outside a sanitized build it is not compiled, but clang-tidy still sees it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(rapt_fuzz_target OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(rapt_fuzz_target PUBLIC rapt_options)

if(RAPT_SANITIZE STREQUAL "address")
  set_property(TARGET rapt_fuzz_target PROPERTY UNITY_BUILD ON)
  add_executable(rapt_fuzz)
  target_link_libraries(rapt_fuzz PRIVATE rapt_fuzz_target ${RAPT_OBJECTS})
  target_link_options(rapt_fuzz PRIVATE -fsanitize=fuzzer)
endif()

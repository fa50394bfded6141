# Each links only the shared library, as a user's program does, and checks its own result.
add_executable(prefill prefill.c)
target_link_libraries(prefill PRIVATE rapt::rapt m)
set_target_properties(prefill PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

add_executable(paged_decode paged_decode.cpp)
target_link_libraries(paged_decode PRIVATE rapt::rapt)
target_compile_features(paged_decode PRIVATE cxx_std_20)

foreach(example prefill paged_decode)
  target_compile_options(${example} PRIVATE ${RAPT_WARNINGS} -Wpedantic)
  add_test(NAME example_${example} COMMAND ${example})
endforeach()

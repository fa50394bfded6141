# It links the library's objects, to question the kernel table about GPUs that are not present.
add_executable(support_table support_table.cpp)
target_link_libraries(support_table PRIVATE ${RAPT_OBJECTS} rapt_options)
set_target_properties(support_table PROPERTIES LINKER_LANGUAGE CXX)

set(page ${PROJECT_SOURCE_DIR}/docs/support.md)
add_custom_target(write_support_table COMMAND support_table ${page})
add_custom_target(check_support_table COMMAND support_table ${page} --check)
if(RAPT_BUILD_TESTS)
  add_test(NAME support_table_is_current COMMAND support_table ${page} --check-cpu)
else()
  set_target_properties(support_table PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

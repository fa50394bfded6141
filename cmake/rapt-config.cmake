include("${CMAKE_CURRENT_LIST_DIR}/rapt-targets.cmake")

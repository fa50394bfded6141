#include "rapt/rapt.h"

const char* rapt_version() { return RAPT_VERSION; }

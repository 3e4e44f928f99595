# On a board: apt install gcc make libjpeg-dev libpng-dev, and librknnrt.so in /usr/lib.
# With the library elsewhere: make LDFLAGS="-L/its/folder -Wl,-rpath,/its/folder"
CFLAGS ?= -O3 -Wall
SOURCES = main.c npu.c picture.c decode.c

# An export that has tail.c also needs onnxruntime's header and library.
# With those outside /usr: make ONNXRUNTIME=/the/folder/that/holds/include/and/lib
ifneq ($(wildcard tail.c),)
ONNXRUNTIME ?= /usr
HEADER := $(firstword $(wildcard $(foreach inner,. onnxruntime onnxruntime/core/session,$(ONNXRUNTIME)/include/$(inner)/onnxruntime_c_api.h)))
ifeq ($(HEADER),)
$(error $(ONNXRUNTIME)/include has no onnxruntime_c_api.h. ../README.md says where to get it)
endif
SOURCES += tail.c
TAIL_FLAGS = -I$(dir $(HEADER)) -L$(ONNXRUNTIME)/lib -Wl,-rpath,$(abspath $(ONNXRUNTIME)/lib) -lonnxruntime
endif

run: $(SOURCES) $(wildcard *.h)
	$(CC) -std=gnu11 $(CFLAGS) $(SOURCES) -o $@ $(LDFLAGS) $(TAIL_FLAGS) -lrknnrt -ljpeg -lpng -lm

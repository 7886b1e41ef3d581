// Reads raw BGR frames from standard input. Writes a PGM mask, or a label, for each. It is C and
// C++.
//
//   ffmpeg -i clip.mp4 -s 1280x720 -pix_fmt bgr24 -f rawvideo - | build/example model.bin
#include <stdio.h>
#include <stdlib.h>

#include "tokenrt.h"

static void check(tokenrt_status status) {
  if (status != TOKENRT_OK) {
    fprintf(stderr, "error: %s\n", tokenrt_error());
    exit(status);
  }
}

static int likeliest(const float* logits, int classes) {
  int best = 0;
  for (int at = 1; at < classes; at++) {
    best = logits[at] > logits[best] ? at : best;
  }
  return best;
}

int main(int count, char** arguments) {
  tokenrt_model* model;
  check(tokenrt_open(count > 1 ? arguments[1] : "model.bin", 0, &model));
  const tokenrt_info* info = tokenrt_describe(model);
  int width = info->frame_width, height = info->frame_height;
  fprintf(stderr, "%s, for frames of %dx%d\n", info->description, width, height);

  size_t area = (size_t)width * (size_t)height;
  uint8_t* pixels = (uint8_t*)malloc(3 * area);
  uint8_t* mask = (uint8_t*)malloc(area);
  void* result = malloc(info->result_bytes);
  tokenrt_frame frame = {pixels, width, height, 3 * (size_t)width, TOKENRT_BGR, TOKENRT_HOST};

  while (fread(pixels, 3 * area, 1, stdin)) {
    check(tokenrt_run(model, &frame, result, info->result_bytes, TOKENRT_HOST, NULL));
    check(tokenrt_wait(model));
    if (info->mask_width) {
      check(tokenrt_enlarge_mask(model, (const uint8_t*)result, mask, (size_t)width));
      printf("P5\n%d %d\n255\n", width, height);
      fwrite(mask, area, 1, stdout);
    } else {
      puts(tokenrt_label(model, likeliest((const float*)result, info->classes)));
    }
    fflush(stdout);
  }
  free(result);
  free(mask);
  free(pixels);
  tokenrt_close(model);
  return 0;
}

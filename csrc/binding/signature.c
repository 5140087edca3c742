// Parses the dimension names of a kernel's table, once, at import.
#include <stdlib.h>

#include "binding/validate.h"

fo_word fo_next_word(const char **text) {
  const char *start = *text + strspn(*text, " ");
  fo_word word = {start, (int)strcspn(start, " ")};
  *text = start + word.length;
  return word;
}

// Returns -1 when there is no room for a new name.
static int name_index(fo_signature *signature, fo_word name) {
  for (int i = 0; i < signature->name_count; i++) {
    fo_word known = signature->names[i];
    if (known.length == name.length && memcmp(known.text, name.text, (size_t)name.length) == 0) return i;
  }
  if (signature->name_count == FO_MAX_NAMES) return -1;
  signature->names[signature->name_count] = name;
  return signature->name_count++;
}

static bool parse_pattern(fo_signature *signature, const char *text, fo_pattern *pattern) {
  pattern->leading = strncmp(text, "...", 3) == 0;
  if (pattern->leading) text += 3;
  pattern->flat = *text == '*';
  text += pattern->flat;
  for (fo_word word = fo_next_word(&text); word.length > 0; word = fo_next_word(&text)) {
    int dim = pattern->count++;
    if (dim == FO_MAX_DIMS) return false;
    if (word.text[word.length - 1] == '?') {
      if (dim > 0) return false;
      pattern->first_optional = true;
      word.length--;
    }
    if (word.text[0] >= '0' && word.text[0] <= '9') {
      pattern->names[dim] = -1;
      pattern->sizes[dim] = strtol(word.text, NULL, 10);
    } else {
      pattern->names[dim] = name_index(signature, word);
      if (pattern->names[dim] < 0) return false;
    }
  }
  if (pattern->flat) return !pattern->leading && pattern->count == 1 && pattern->names[0] >= 0;
  return !pattern->leading || pattern->count == 1;
}

bool fo_parse_signature(const fo_kernel *kernel, fo_signature *signature, fo_error *error) {
  *signature = (fo_signature){.kernel = kernel};
  for (int i = 0; i < kernel->argument_count; i++) {
    const fo_argument *argument = &kernel->arguments[i];
    signature->lists += fo_is_list(argument->role) || argument->role == FO_INTEGERS;
    if (signature->lists > FO_MAX_LISTS) return fo_refuse(error, "the table of %s has too many lists", kernel->name);
    if (argument->role >= FO_REAL) continue;
    char letter = argument->dtype[0];
    bool known_dtype =
        letter == 'b' || letter == 'f' || letter == 'i' || letter == 'm' || (letter >= 'A' && letter <= 'Z');
    if (!known_dtype || !parse_pattern(signature, argument->dims, &signature->patterns[i])) {
      return fo_refuse(error, "the table of %s is malformed at %s", kernel->name, argument->name);
    }
  }
  return true;
}

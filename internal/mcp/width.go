package mcp

import "slices"

// WiderThan reports whether data has more than limits[i] values at nesting level i+1, where level 1
// is the members of data itself. It guards a decoder, to which each value costs far more memory than
// its few bytes of JSON. Deeper levels are not counted, and malformed JSON is left to that decoder.
func WiderThan(data []byte, limits ...int) bool {
	s := scan(data)
	defer s.release()
	left := slices.Clone(limits)
	for {
		level, next := s.StackDepth(), s.PeekKind()
		parent, tokens := s.StackIndex(level)
		isName := parent == '{' && tokens%2 == 0
		if level > 0 && !isName && next != ']' {
			left[level-1]--
			if left[level-1] < 0 {
				return true
			}
		}
		var err error
		if level == len(limits) && (next == '{' || next == '[') {
			err = s.SkipValue()
		} else {
			_, err = s.ReadToken()
		}
		if err != nil || s.StackDepth() == 0 {
			return false
		}
	}
}

package approval

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/nexusd/nexusd/internal/mcp"
)

// Legible returns the same JSON on one line, with every character escaped that could hide or reorder the others.
func Legible(arguments mcp.Raw) string {
	var text strings.Builder
	for _, r := range string(mcp.Encode(arguments)) {
		if unicode.IsPrint(r) &&
			!unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector) {
			text.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&text, `\u%04x`, unit)
		}
	}
	return text.String()
}

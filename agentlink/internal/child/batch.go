// Package child starts a program so that its arguments stay text, and so that a
// launcher such as npx can be stopped together with what it started.
package child

import (
	"errors"
	"strings"
)

// maxBatchLine is cmd.exe's limit of 8,191 characters, less a margin for what a launcher adds.
const maxBatchLine = 8000

// batchLine is the command with which cmd.exe runs a batch file. It must reach
// cmd.exe as a variable's value, where a percent sign means nothing.
func batchLine(script string, args []string) (string, error) {
	words := []string{`"` + script + `"`}
	for _, arg := range args {
		if strings.ContainsAny(arg, "\r\n\x00") {
			return "", errors.New("a .cmd or .bat file cannot take an argument with a line break; name the program " +
				"that it starts instead")
		}
		words = append(words, batchWord(arg))
	}
	line := strings.Join(words, " ")
	if len(line) > maxBatchLine {
		return "", errors.New(
			"its arguments are too long for a .cmd or .bat file; name the program that it starts instead")
	}
	return line, nil
}

// batchWord quotes for two readers: cmd.exe, to which all is text between quotes, and the C runtime of the program that
// gets the batch file's %*. A quote is doubled, because cmd.exe would take \" for the end.
func batchWord(arg string) string {
	const plain = `abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./:@+\`
	if arg != "" && strings.Trim(arg, plain) == "" {
		return arg // a batch file may compare it with a bare word
	}
	parts := strings.Split(arg, `"`)
	for i, part := range parts {
		parts[i] += part[len(strings.TrimRight(part, `\`)):] // backslashes before a quote count half
	}
	return `"` + strings.Join(parts, `""`) + `"`
}

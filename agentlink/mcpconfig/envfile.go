package mcpconfig

import (
	"fmt"
	"strings"
)

func readEnvFile(path string) (map[string]string, error) {
	if path == "" {
		return map[string]string{}, nil
	}
	var env map[string]string
	text, err := readText(path)
	if err == nil {
		env, err = parseEnvFile(string(text))
	}
	if err != nil {
		return map[string]string{}, fmt.Errorf(`its "envFile" %s: %w`, path, err)
	}
	return env, nil
}

const quotes = "\"'`"

var (
	lineBreaks       = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	quotedLineBreaks = strings.NewReplacer(`\n`, "\n", `\r`, "\r")
)

// parseEnvFile follows VS Code: nothing is expanded, a # outside quotes starts a comment, and a line
// that sets nothing is skipped. It also takes a quoted value of several lines, which VS Code would cut.
func parseEnvFile(text string) (map[string]string, error) {
	env := map[string]string{}
	lines := strings.Split(lineBreaks.Replace(text), "\n")
	for i := 0; i < len(lines); i++ {
		line := strings.TrimPrefix(strings.TrimSpace(lines[i]), "export ")
		separator := indexUnquoted(line, "=:")
		if separator >= 0 && line[0] != '#' {
			name, value := strings.TrimSpace(line[:separator]), strings.TrimSpace(line[separator+1:])
			more := continuation(value, lines[i+1:])
			if len(more) > 0 {
				value += "\n" + strings.Join(more, "\n")
			}
			if name != "" {
				env[name] = envValue(value)
			}
			line = name + value
			i += len(more)
		}
		if strings.Contains(line, "\x00") {
			return nil, fmt.Errorf("line %d has a NUL character; save the file as UTF-8", i+1)
		}
	}
	return env, nil
}

// indexUnquoted finds the first of chars outside quotes.
func indexUnquoted(text, chars string) int {
	for i := 0; i < len(text); i++ {
		if strings.IndexByte(chars, text[i]) >= 0 {
			return i
		}
		if strings.IndexByte(quotes, text[i]) >= 0 {
			length := closingQuote(text[i+1:], text[i])
			if length < 0 {
				break
			}
			i += 1 + length
		}
	}
	return -1
}

func closingQuote(text string, quote byte) int {
	for i := range len(text) {
		if text[i] == quote && (i == 0 || text[i-1] != '\\') {
			return i
		}
	}
	return -1
}

// continuation returns the lines that belong to a value whose opening quote is closed at the end of a later line.
func continuation(value string, following []string) []string {
	if value == "" || strings.IndexByte(quotes, value[0]) < 0 || closingQuote(value[1:], value[0]) >= 0 {
		return nil
	}
	// In DIR="C:\logs\" the last quote closes, backslash or not.
	if len(value) > 1 && value[len(value)-1] == value[0] {
		return nil
	}
	for i, line := range following {
		end := closingQuote(line, value[0])
		if end < 0 {
			continue
		}
		rest := strings.TrimSpace(line[end+1:])
		if rest == "" || strings.HasPrefix(line[end+1:], " #") {
			return following[:i+1]
		}
		break
	}
	return nil
}

func envValue(value string) string {
	if comment := indexUnquoted(value, "#"); comment >= 0 {
		value = value[:comment]
	}
	value = strings.TrimSpace(value)
	last := len(value) - 1
	switch {
	case last < 1 || value[0] != value[last] || strings.IndexByte(quotes, value[0]) < 0:
		return value
	case value[0] == '"':
		return quotedLineBreaks.Replace(value[1:last])
	}
	return value[1:last]
}

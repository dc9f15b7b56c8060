package cliutil

import (
	"encoding/json"
	"fmt"
	"io"
	stdlog "log"
	"log/slog"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/mattn/go-isatty"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
)

// AddJSONFlag gives cmd and its subcommands --json, which Print obeys.
func AddJSONFlag(cmd *cobra.Command) {
	cmd.PersistentFlags().Bool("json", false, "print JSON")
}

// WantsJSON reports whether --json was given.
func WantsJSON(cmd *cobra.Command) bool {
	asJSON, _ := cmd.Flags().GetBool("json") // the root has that flag
	return asJSON
}

// Print writes value as JSON if --json was given, and calls printText otherwise.
func Print(cmd *cobra.Command, value any, printText func(w io.Writer)) error {
	if !WantsJSON(cmd) {
		printText(cmd.OutOrStdout())
		return nil
	}
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// Printable keeps text from another machine from sending control codes to the terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' && r != '\r' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// OneLine is Printable for text that must also keep to its line.
func OneLine(text string) string { return strings.Join(strings.Fields(Printable(text)), " ") }

// LogLevels completes --log-level.
var LogLevels = OneOf("debug", "info", "warn", "error")

// AddLogFlag gives cmd --log-level, which Logger obeys.
func AddLogFlag(cmd *cobra.Command, defaultLevel string) {
	cmd.Flags().String("log-level", defaultLevel, "debug, info, warn or error")
}

// Logger logs to stderr: readably on a terminal, and as JSON elsewhere. It also
// takes over the standard library's log, which some dependencies use.
func Logger(cmd *cobra.Command) (zerolog.Logger, error) {
	name, _ := cmd.Flags().GetString("log-level")
	level, err := zerolog.ParseLevel(name)
	if err != nil || level == zerolog.NoLevel {
		return zerolog.Nop(), fmt.Errorf("the log level %q is unknown; choose debug, info, warn or error", name)
	}
	out := cmd.ErrOrStderr()
	if out == os.Stderr && isatty.IsTerminal(os.Stderr.Fd()) {
		out = zerolog.ConsoleWriter{Out: os.Stderr, TimeFormat: time.TimeOnly}
	}
	log := zerolog.New(out).Level(level).With().Timestamp().Logger()
	stdlog.SetFlags(0)
	stdlog.SetOutput(stdLog{log})
	slog.SetLogLoggerLevel(slog.LevelError) // below that, a dependency repeats what strangers have sent
	return log, nil
}

type stdLog struct{ log zerolog.Logger }

func (l stdLog) Write(line []byte) (int, error) {
	l.log.Info().Msg(strings.TrimSpace(string(line)))
	return len(line), nil
}

package cliutil

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	stdlog "log"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/termtext"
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

// Printable is termtext.Printable.
func Printable(text string) string { return termtext.Printable(text) }

// OneLine is termtext.OneLine.
func OneLine(text string) string { return termtext.OneLine(text) }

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

// AddWaitFlag gives a command that checks things --wait. what names the thing that it waits for.
func AddWaitFlag(cmd *cobra.Command, what string) *time.Duration {
	wait := cmd.Flags().Duration("wait", diag.DefaultWait, "how long to wait for "+what)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *wait < time.Millisecond || *wait > diag.MaxWait {
			return fmt.Errorf("--wait is %v, but must be from 1ms to %v", *wait, diag.MaxWait)
		}
		return nil
	}
	return wait
}

// PrintReport is Print for a value that holds report. It fails the command if a check has failed.
func PrintReport(cmd *cobra.Command, value any, heading string, report diag.Report) error {
	if cmd.Context().Err() != nil { // the findings would blame the network
		return errors.New("interrupted")
	}
	err := Print(cmd, value, func(w io.Writer) {
		fmt.Fprint(w, Printable(heading))
		printFindings(w, report.Findings)
	})
	if err == nil && !report.OK {
		return ErrReported
	}
	return err
}

func printFindings(w io.Writer, findings []diag.Finding) {
	labels := map[diag.Level]string{diag.OK: "ok", diag.Skipped: "-", diag.Warn: "WARN", diag.Fail: "FAIL"}
	counts := map[diag.Level]int{}
	for _, f := range findings {
		counts[f.Level]++
		fmt.Fprintf(w, "%-4s  %-11s  %s\n", labels[f.Level], f.Check, OneLine(f.Summary))
		if f.Fix != "" {
			fmt.Fprintf(w, "%19sFix: %s\n", "", OneLine(f.Fix))
		}
	}
	if counts[diag.Fail]+counts[diag.Warn] == 0 {
		fmt.Fprintln(w, "\nNothing is wrong.")
	} else {
		fmt.Fprintf(w, "\nFailures: %d. Warnings: %d.\n", counts[diag.Fail], counts[diag.Warn])
	}
}

package cliutil

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/internal/diag"
)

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

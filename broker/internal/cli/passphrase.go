package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
)

const (
	passphraseVariable = "NEXUS_BACKUP_PASSPHRASE" //nolint:gosec // a name
	passphraseHelp     = "The passphrase comes from --passphrase-file, " + passphraseVariable + " or a prompt."
)

// passphraseSource finds a backup's passphrase. No flag takes the text itself, which ps would show.
type passphraseSource struct {
	file  string
	typed bool
	// content is the file's, once it is loaded. A pipe can be read only once.
	content []byte
}

func (s *passphraseSource) addFlag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&s.file, "passphrase-file", "", "`file` whose one line is the passphrase")
}

func (s *passphraseSource) read(cmd *cobra.Command) (passphrase string, err error) {
	text := []byte(os.Getenv(passphraseVariable))
	switch {
	case s.file != "":
		err = s.load()
		text = s.content
	case len(text) > 0:
	case term.IsTerminal(int(os.Stdin.Fd())):
		s.typed = true
		text, err = askHidden(cmd, "Passphrase: ")
	default:
		err = errors.New("there is no terminal to ask for the passphrase; set " + passphraseVariable +
			", or give --passphrase-file")
	}
	passphrase = strings.TrimSpace(string(text))
	if err == nil && (passphrase == "" || strings.ContainsAny(passphrase, "\r\n")) {
		err = errors.New("a passphrase is one line, and not an empty one")
	}
	return passphrase, err
}

// choose is read for a new backup, where a slip of the finger would lose it.
func (s *passphraseSource) choose(cmd *cobra.Command) (string, error) {
	passphrase, err := s.read(cmd)
	if err == nil && utf8.RuneCountInString(passphrase) < owner.MinPassword {
		err = fmt.Errorf("the passphrase guards every key of the broker, and needs at least %d characters",
			owner.MinPassword)
	}
	if err != nil || !s.typed {
		return passphrase, err
	}
	again, err := askHidden(cmd, "Again: ")
	if err == nil && strings.TrimSpace(string(again)) != passphrase {
		err = errors.New("the two passphrases differ")
	}
	return passphrase, err
}

// load reads the file, if one was named.
func (s *passphraseSource) load() error {
	if s.file == "" || s.content != nil {
		return nil
	}
	file, err := os.Open(s.file)
	if err != nil {
		return err
	}
	defer file.Close()
	s.content, err = ReadText(io.LimitReader(file, MaxValueInput))
	return err
}

// askHidden reads a line from the terminal without showing it.
func askHidden(cmd *cobra.Command, prompt string) ([]byte, error) {
	fd := int(os.Stdin.Fd())
	state, err := term.GetState(fd)
	if err != nil {
		return nil, err
	}
	// Ctrl-C only ends the context, and nothing interrupts the read.
	defer context.AfterFunc(cmd.Context(), func() {
		_ = term.Restore(fd, state) // the terminal is gone
		fmt.Fprintln(cmd.ErrOrStderr())
		os.Exit(1)
	})()
	fmt.Fprint(cmd.ErrOrStderr(), prompt)
	defer fmt.Fprintln(cmd.ErrOrStderr())
	return term.ReadPassword(fd)
}

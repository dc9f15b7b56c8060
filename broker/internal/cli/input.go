package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// maxInput is more than the broker takes, so that it refuses what is truncated here.
const maxInput = 1 << 20

// readText decodes text that begins with a byte order mark, as Windows writes it.
func readText(r io.Reader) ([]byte, error) {
	return io.ReadAll(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
}

// ReadInput reads text from standard input.
func (c *Context) ReadInput() ([]byte, error) {
	return cliutil.Interruptible(c, func() ([]byte, error) {
		return readText(io.LimitReader(c.Cmd.InOrStdin(), maxInput))
	})
}

// ReadSecret reads a value from standard input, and prompts for it on a terminal.
func (c *Context) ReadSecret() (string, error) { return c.askSecret("Value") }

func (c *Context) askSecret(prompt string) (value string, err error) {
	var data []byte
	if term.IsTerminal(int(os.Stdin.Fd())) {
		data, err = askHidden(c.Cmd, prompt+": ")
	} else {
		data, err = c.ReadInput()
	}
	if err == nil && len(data) == 0 { // most likely a pipe whose first command failed
		err = protocol.ErrNoValue
	}
	return bareValue(c.Cmd.ErrOrStderr(), string(data)), err
}

// bareValue drops the last line end, and the blank lines around a value of one line.
// Spaces may be part of a password, so they stay, with a warning: nobody sees a secret again.
func bareValue(warnings io.Writer, text string) string {
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(text)), func(line string) bool {
		return strings.TrimSpace(line) == ""
	})
	if len(lines) == 1 {
		text = lines[0]
	}
	text = strings.TrimSuffix(strings.TrimSuffix(text, "\n"), "\r")
	if len(lines) == 1 && text != strings.TrimSpace(text) {
		fmt.Fprintln(warnings,
			"The value begins or ends with white space, which is kept. If that is a slip, set it again.")
	}
	return text
}

// askHidden reads a line from the terminal without showing it.
func askHidden(cmd *cobra.Command, prompt string) ([]byte, error) {
	fd := int(os.Stdin.Fd())
	state, err := term.GetState(fd)
	if err != nil {
		return nil, err
	}
	fmt.Fprint(cmd.ErrOrStderr(), prompt)
	defer fmt.Fprintln(cmd.ErrOrStderr())
	line, err := cliutil.Interruptible(cmd.Context(), func() ([]byte, error) { return term.ReadPassword(fd) })
	if cmd.Context().Err() != nil {
		_ = term.Restore(fd, state) // the terminal is gone
		return nil, cliutil.ErrReported
	}
	return line, err
}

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

// choose is read for a new backup, where a typing error would lose it, so a prompt asks twice.
func (s *passphraseSource) choose(cmd *cobra.Command) (string, error) {
	passphrase, err := s.read(cmd)
	if err == nil && utf8.RuneCountInString(passphrase) < user.MinPassword {
		err = fmt.Errorf("the passphrase guards every key of the broker, and needs at least %d characters",
			user.MinPassword)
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
	s.content, err = readText(io.LimitReader(file, maxInput))
	return err
}

package notes

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	maxIdentityFile = 64 << 10
	// labelLength is how much of a public key names it. A post-quantum one has 2,000 characters.
	labelLength = 32
)

var labelForm = regexp.MustCompile(`^age1[a-z0-9]{28}$`)

// key is an age identity, with its public half.
type key struct {
	identity          age.Identity
	recipient         age.Recipient
	public, algorithm string
}

func (k key) label() string { return k.public[:labelLength] }

// parseKeys reads what age-keygen writes. age's own error could quote a secret, so it is dropped.
func parseKeys(text string) (keys []key, ok bool) {
	identities, err := age.ParseIdentities(strings.NewReader(textutil.Normalize(text)))
	for _, identity := range identities {
		switch identity := identity.(type) {
		case *age.X25519Identity:
			keys = append(keys, key{identity, identity.Recipient(), identity.Recipient().String(), "age/X25519"})
		case *age.HybridIdentity:
			keys = append(keys,
				key{identity, identity.Recipient(), identity.Recipient().String(), "age/MLKEM768-X25519"})
		}
	}
	return keys, err == nil && len(keys) > 0
}

// readIdentityFile keeps the file's path out of its errors, which a model may see.
func readIdentityFile(path string) ([]key, error) {
	text, err := readSmallFile(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	if err != nil {
		return nil, sdk.Errorf(codeIdentityInvalid,
			"The notes plugin's identity_file cannot be read: %v. No note was changed. "+
				"The owner must put the file in place, or correct the setting.", err)
	}
	keys, ok := parseKeys(text)
	if !ok {
		return nil, sdk.Errorf(codeIdentityInvalid,
			"The notes plugin's identity_file is not as age-keygen writes it: lines of AGE-SECRET-KEY-..., with no "+
				"passphrase. No note was changed.")
	}
	return keys, nil
}

func readSmallFile(path string) (string, error) {
	// Opening a pipe would wait for ever.
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() || info.Size() > maxIdentityFile {
		return "", errors.New("it is not a regular file of a key's size")
	}
	data, err := os.ReadFile(path)
	return string(data), err
}

func (k key) encrypt(plaintext []byte) ([]byte, error) {
	var sealed bytes.Buffer
	w, err := age.Encrypt(&sealed, k.recipient)
	if err != nil {
		return nil, err
	}
	_, err = w.Write(plaintext)
	err = errors.Join(err, w.Close())
	return sealed.Bytes(), err
}

func (k key) decrypt(sealed []byte) ([]byte, error) {
	r, err := age.Decrypt(bytes.NewReader(sealed), k.identity)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

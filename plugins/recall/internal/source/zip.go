package source

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/japanese"
	"golang.org/x/text/encoding/korean"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/encoding/traditionalchinese"

	"github.com/nexusd/nexusd/sdk"
)

// codePages are those in which Windows writes a zip's names, by the language that it is set to.
var codePages = map[string]encoding.Encoding{
	"western": charmap.CodePage850, "central-european": charmap.CodePage852, "cyrillic": charmap.CodePage866,
	"japanese": japanese.ShiftJIS, "korean": korean.EUCKR, "simplified-chinese": simplifiedchinese.GBK,
	"traditional-chinese": traditionalchinese.Big5,
}

// Languages are the values that Zip takes.
func Languages() []string { return slices.Sorted(maps.Keys(codePages)) }

// CheckLanguage accepts those, and "".
func CheckLanguage(language string) error {
	if language != "" && codePages[language] == nil {
		return sdk.Invalidf("The language of a zip's names is one of %s.", strings.Join(Languages(), ", "))
	}
	return nil
}

var (
	errUnknownNames = sdk.Invalidf("The zip does not say how this name is encoded. " +
		"Import it again with the language of the Windows that made it (--zip-names).")
	errOutside   = sdk.Invalidf("Its path leads out of the zip's folder.")
	errEncrypted = sdk.Invalidf("It is protected by a password. Unpack the zip, and import the folder.")
	errPacking   = sdk.Invalidf("It is packed in a way that Recall cannot read. Unpack the zip, and import the folder.")
)

// Zip lists an archive's items. language is for names that are not UTF-8. Without it,
// those are read only if they are plainly of a Western language.
func Zip(archive io.ReaderAt, size int64, language string) (items []Item, err error) {
	reader, err := zip.NewReader(archive, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, sdk.Invalidf("The file is not a zip, or is cut short.")
	}
	names := make([]string, len(reader.File))
	for i, file := range reader.File {
		names[i] = nameOf(file)
	}
	if language == "" && !slices.ContainsFunc(names, isNotWestern) {
		language = "western"
	}
	for i, file := range reader.File {
		item := Item{Name: names[i], Type: file.Mode().Type(), Open: zipOpener(file)}
		if page := codePages[language]; page != nil && !utf8.ValidString(item.Name) {
			item.Name, _ = page.NewDecoder().String(item.Name) // it replaces what it cannot decode
		}
		// Older tools of Windows part folders by a backslash.
		if item.Name = strings.ReplaceAll(item.Name, `\`, "/"); strings.HasSuffix(item.Name, "/") {
			item.Type = fs.ModeDir
		}
		item.Name = strings.TrimSuffix(strings.TrimPrefix(item.Name, "./"), "/")
		const encrypted = 1
		switch {
		case item.Name == "":
			continue
		case !utf8.ValidString(item.Name) || strings.ContainsRune(item.Name, utf8.RuneError):
			item.Name, item.Err = strings.ToValidUTF8(item.Name, "\ufffd"), errUnknownNames
		case !fs.ValidPath(item.Name):
			item.Err = errOutside
		case file.Flags&encrypted != 0 && !item.Type.IsDir():
			item.Err = errEncrypted
		}
		items = append(items, item)
	}
	return items, nil
}

// nameOf prefers the Unicode Path field that some tools add. macOS writes UTF-8 without saying so.
func nameOf(file *zip.File) string {
	const unicodePath, head = 0x7075, 5 // a version, and the checksum of the name that it stands for
	for extra := file.Extra; len(extra) >= 4; {
		end := min(4+int(binary.LittleEndian.Uint16(extra[2:])), len(extra))
		if field := extra[4:end]; binary.LittleEndian.Uint16(extra) == unicodePath && len(field) > head &&
			binary.LittleEndian.Uint32(field[1:]) == crc32.ChecksumIEEE([]byte(file.Name)) {
			return string(field[head:])
		}
		extra = extra[end:]
	}
	return file.Name
}

// notWestern matches what other scripts look like in the Western code page: signs, and long runs of accents.
var notWestern = regexp.MustCompile(`[^\x00-\x7f\p{Latin}]|[^\x00-\x7f]{3}|(?:[^\x00-\x7f].){3}`)

func isNotWestern(name string) bool {
	if utf8.ValidString(name) {
		return false
	}
	decoded, _ := charmap.CodePage850.NewDecoder().String(name) // every byte has a character
	return notWestern.MatchString(decoded)
}

func zipOpener(file *zip.File) func() (io.ReadCloser, int64, time.Time, error) {
	return func() (io.ReadCloser, int64, time.Time, error) {
		content, err := file.Open()
		if errors.Is(err, zip.ErrAlgorithm) {
			err = errPacking
		}
		return content, file.FileInfo().Size(), file.Modified, err
	}
}

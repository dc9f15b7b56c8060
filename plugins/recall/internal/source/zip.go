package source

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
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

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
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

// Zip lists an archive's items. language is for names that are not UTF-8.
func Zip(archive io.ReaderAt, size int64, language string) (items []Item, err error) {
	reader, err := zip.NewReader(archive, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, sdk.Invalidf("The file is not a zip, or is cut short.")
	}
	if unpackedSize(reader) > freeBytes+maxRatio*uint64(size) {
		return nil, sdk.Errorf(sdk.TooLarge, "The zip unpacks to over %d times its size, which notes do not. "+
			"If you trust it, unpack it and import the folder.", maxRatio)
	}
	for _, file := range reader.File {
		item := Item{Name: nameOf(file), Type: file.Mode().Type(), Open: zipOpener(file)}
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

// A zip may unpack to freeBytes, and maxRatio times its size, so that a small one cannot fill the storage.
const freeBytes, maxRatio = 64 << 20, 100

// unpackedSize counts the files that are small enough to be read. None can be larger than it claims.
func unpackedSize(reader *zip.Reader) (size uint64) {
	for _, file := range reader.File {
		if file.UncompressedSize64 <= library.MaxAttachment {
			size += file.UncompressedSize64
		}
	}
	return size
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

func zipOpener(file *zip.File) func() (io.ReadCloser, int64, time.Time, error) {
	return func() (io.ReadCloser, int64, time.Time, error) {
		content, err := file.Open()
		if errors.Is(err, zip.ErrAlgorithm) {
			err = errPacking
		}
		return content, file.FileInfo().Size(), file.Modified, err
	}
}

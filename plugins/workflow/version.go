package workflow

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

var (
	releaseForm = regexp.MustCompile(`^v?(\d+(?:\.\d+)*)`)
	partForm    = regexp.MustCompile(`\d+|[a-z]+`)
)

// compareVersions orders as Semantic Versioning does, but takes any version that a
// template may have: v2, 1.0, 1.2.3.4, 2027.01.05 and rc10 after rc9.
func compareVersions(a, b string) int {
	releaseA, suffixA := splitVersion(a)
	releaseB, suffixB := splitVersion(b)
	if order := slices.CompareFunc(releaseA, releaseB, compareParts); order != 0 {
		return order
	}
	if len(suffixA) == 0 || len(suffixB) == 0 {
		return cmp.Compare(len(suffixB), len(suffixA)) // a release follows its pre-releases
	}
	return slices.CompareFunc(suffixA, suffixB, compareParts)
}

// splitVersion returns the leading numbers, less zeros at their end, and the numbers and words after them.
func splitVersion(version string) (release, suffix []string) {
	version = strings.ToLower(version)
	if found := releaseForm.FindStringSubmatch(version); found != nil {
		release, version = strings.Split(found[1], "."), version[len(found[0]):]
	}
	for len(release) > 0 && strings.Trim(release[len(release)-1], "0") == "" {
		release = release[:len(release)-1]
	}
	return release, partForm.FindAllString(version, -1)
}

// compareParts puts numbers, of any length, before words.
func compareParts(a, b string) int {
	if a[0] > '9' || b[0] > '9' {
		return strings.Compare(a, b)
	}
	a, b = strings.TrimLeft(a, "0"), strings.TrimLeft(b, "0")
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}

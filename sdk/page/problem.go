package page

import (
	"html/template"

	"github.com/nexusd/nexusd/internal/fault"
)

// At says which of a form's fields err is about, so that the console shows it there. Nil stays nil.
func At(field string, err error) error { return fault.At(field, err) }

// FieldOf returns the field that At has named, or "".
func FieldOf(err error) string { return fault.FieldOf(err) }

// Problem renders why a form was refused. field may be empty.
func Problem(message, field string) template.HTML {
	if field == "" {
		return trusted(`<p class="problem" role="alert">%s</p>`, message)
	}
	return trusted(`<p class="problem" role="alert" data-field="%s">%s</p>`, field, message)
}

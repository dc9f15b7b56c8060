package page

import (
	"errors"
	"html/template"
)

type fieldError struct {
	error
	field string
}

func (e fieldError) Unwrap() error { return e.error }

// At says which of a form's fields err is about, so that the console shows it there. Nil stays nil.
func At(field string, err error) error {
	if err == nil {
		return nil
	}
	return fieldError{err, field}
}

// FieldOf returns the field that At has named, or "".
func FieldOf(err error) string {
	at, _ := errors.AsType[fieldError](err)
	return at.field
}

// Problem renders why a form was refused. field may be empty.
func Problem(message, field string) template.HTML {
	if field == "" {
		return trusted(`<p class="problem" role="alert">%s</p>`, message)
	}
	return trusted(`<p class="problem" role="alert" data-field="%s">%s</p>`, field, message)
}
